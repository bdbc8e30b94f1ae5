//! Somebody who is not root, with Postern installed outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use tokio::process::Command;

use crate::support::*;

pub const KEY: &str = "sk-ant-api03-the-real-key-of-the-caller";

pub struct User<'a> {
    pub home: PathBuf,
    /// In the home folder. Commands start here.
    pub project: PathBuf,
    pub postern: PathBuf,
    world: &'a World,
}

impl<'a> User<'a> {
    pub fn new(world: &'a World) -> Self {
        let postern = world.write("bin/postern", "");
        mount(Some(POSTERN), &postern, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        let (home, project) = (world.dir.join("home"), world.dir.join("home/project"));
        fs::create_dir_all(&project).unwrap();
        let user = Self { home, project, postern, world };
        user.own(&user.project);
        user.own(&user.home);
        user.own(&world.dir.join("tmp"));
        user
    }

    /// Writes a file below the project, or below the home folder if it starts with `~/`.
    pub fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.world.write(self.path(name), content);
        path.ancestors().take_while(|it| *it != self.home).for_each(|it| self.own(it));
        path
    }

    pub fn path(&self, name: &str) -> PathBuf {
        name.strip_prefix("~/").map_or(self.project.join(name), |name| self.home.join(name))
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|why| panic!("{name}: {why}"))
    }

    /// Runs a script on the host, which must succeed.
    pub async fn sh(&self, script: &str) -> String {
        self.command("sh").args(["-ec", script]).ok().await
    }

    /// Makes the project a repository with one commit, of all that is in it.
    pub async fn init_git(&self) {
        self.sh("git config --global user.name Dev; git config --global user.email dev@example.com
                 git init -qb main; git add -A; git commit -qm first --allow-empty")
            .await;
    }

    /// The world's CA stands for the public ones.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.world.command_as_user(&program);
        if has_other_users() {
            command = self.world.command("setpriv");
            command.args(["--reuid=1000", "--regid=1000", "--clear-groups"]).arg(tool(program));
        }
        let path = format!("{}:/usr/bin:/bin", self.world.dir.join("bin").display());
        command.env("PATH", path).env("SSL_CERT_FILE", self.world.dir.join("test-ca.crt"));
        command.env("ANTHROPIC_API_KEY", KEY).current_dir(&self.project);
        command
    }

    /// `postern run FLAGS -- sh -c SCRIPT`
    pub fn run(&self, flags: &str, script: &str) -> Command {
        let mut command = self.command(&self.postern);
        command.arg("run").args(flags.split_whitespace()).args(["--", "sh", "-c", script]);
        command
    }

    pub fn own(&self, path: &Path) {
        if has_other_users() {
            std::os::unix::fs::chown(path, Some(1000), Some(1000)).unwrap();
        }
    }
}

/// Tests that were not started by root have one user, who can only be given another number.
fn has_other_users() -> bool {
    !fs::read_to_string("/proc/self/uid_map").unwrap().trim_end().ends_with(" 1")
}
