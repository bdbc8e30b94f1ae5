//! Which of the host's files the command sees, beside the system's.

mod copies;
mod formats;
mod hidden;
mod hints;
mod history;
mod known;
mod links;
mod repository;
mod settings;
mod toolchains;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, bail, ensure};

use super::secrets::Secrets;
use crate::cli::user_files::UserFiles;
use crate::config::{Agent, RunFlags};
use crate::domain::Time;
use crate::sandbox::confine::nofollow::ResolvedPath;
use crate::sandbox::confine::{GuardPlan, Mount, MountSource, SYSTEM_FOLDERS};
use crate::tls::create_private_dir;
pub use known::expand;
use known::{KNOWN, path_in, search_path};
use links::WritablePlaces;
use repository::Repository;
pub use settings::UserSettings;

/// The sandbox has its own of each.
const KERNEL_FOLDERS: [&str; 4] = ["/dev", "/proc", "/run", "/sys"];
const FOLDERS_OF_HOMES: [&str; 3] = ["/home", "/usr/home", "/var/home"];

pub struct View {
    pub project: PathBuf,
    /// The real one, at whose path the sandbox finds its own.
    pub home: PathBuf,
    /// In Postern's state: the sandbox's home, and what else is kept for this project.
    own_folder: PathBuf,
    repository: Option<Repository>,
    places: WritablePlaces,
    mounts: Vec<Mount>,
    /// Nothing at or below these is shown.
    hidden: Vec<PathBuf>,
    /// The run does not start if one of these cannot be hidden.
    must_hide: Vec<PathBuf>,
    revealed: Vec<PathBuf>,
    guard: GuardPlan,
    /// For the summary.
    pub notes: Vec<String>,
}

impl View {
    pub fn new(
        project: PathBuf,
        flags: &RunFlags,
        secrets: &Secrets,
        user: &UserFiles,
    ) -> anyhow::Result<Self> {
        let home = user.home.canonicalize().unwrap_or_else(|_| user.home.clone());
        check_project(&project, &home)?;
        let own_folder = user.project_folder(&project)?;
        let mut view = Self {
            places: WritablePlaces::load(user.writable_record(), &project),
            repository: None,
            mounts: Vec::new(),
            hidden: Vec::new(),
            must_hide: Vec::new(),
            revealed: Vec::new(),
            guard: GuardPlan::default(),
            notes: Vec::new(),
            own_folder,
            project,
            home,
        };
        view.choose_hidden(flags, secrets, user)?;
        view.add_own_folders(&user.home)?;
        view.add_project()?;
        view.add_flags(flags)?;
        view.add_toolchains();
        view.protect_what_the_host_obeys(secrets);
        view.guard.state = user.state.canonicalize()?.into();
        let time = Time::now().to_string().replace(':', "-");
        view.guard.aside = view.own_folder.join("aside").join(time).into();
        Ok(view)
    }

    /// The host's path for a file that Postern itself will open.
    pub fn real_path(&self, path: &Path) -> anyhow::Result<PathBuf> {
        if is_stream(path) { Ok(path.into()) } else { Ok(self.places.resolve(path)?.real) }
    }

    pub fn guard_plan(&mut self, settings: &UserSettings) -> anyhow::Result<GuardPlan> {
        self.show_tracked()?;
        let private = self.mounts.iter().filter(|it| matches!(it.source, MountSource::Private(_)));
        let unseen = private.map(|it| &it.path).chain(&self.hidden);
        self.guard.hidden = unseen.filter(|it| !self.guard.roots.contains(it)).cloned().collect();
        self.guard.hooks_path.clone_from(&settings.hooks_path);
        self.guard.home = self.home.clone().into();
        Ok(std::mem::take(&mut self.guard))
    }

    /// Chromium prefers the first of its two places. It is in memory, as each run has its own CA.
    pub fn nss_folder(&mut self) -> Option<PathBuf> {
        let folder = self.home.join(".pki/nssdb");
        let has_mount_point =
            !self.is_visible(&folder) || folder.canonicalize().is_ok_and(|it| it == folder);
        self.mounts.push(Mount::new(&folder, MountSource::Memory));
        has_mount_point.then_some(folder)
    }

    pub fn into_mounts(self) -> Vec<Mount> {
        self.mounts
    }

    fn add_own_folders(&mut self, home_as_named: &Path) -> anyhow::Result<()> {
        let moved = KNOWN.folders.keys().filter_map(|name| Some((&**name, path_in(name)?)));
        for (name, path) in [("home", home_as_named.to_owned())].into_iter().chain(moved) {
            let Some(real) = self.link_to(&path) else { continue };
            let is_covered = matches!(self.source_at(&real), Some(MountSource::Private(_)));
            let is_shared = self.home.starts_with(&real) || real == Path::new("/tmp");
            if name == "home" || !is_covered && !is_shared && !real.starts_with(&self.project) {
                let source = self.own_folder.join(name);
                create_private_dir(&source)?;
                self.mounts.push(Mount::new(real, MountSource::Private(source)));
            }
        }
        for path in ["TMPDIR", "XDG_RUNTIME_DIR"].into_iter().filter_map(path_in) {
            let real = self.link_to(&path).filter(|it| !self.home.starts_with(it));
            if let Some(real) = real.filter(|it| !it.starts_with(&self.project)) {
                self.mounts.push(Mount::new(real, MountSource::Memory));
            }
        }
        Ok(())
    }

    fn add_project(&mut self) -> anyhow::Result<()> {
        let project = self.project.clone();
        if let Some(around) = self.hidden.iter().find(|it| project.starts_with(it)) {
            bail!("{} is hidden from the command: start it elsewhere", around.display());
        }
        self.add_writable(&project)?;
        // The shell's name for the folder, where that has a symlink in it.
        path_in("PWD").and_then(|named| self.link_to(&named));
        match Repository::around(&project, &self.home) {
            Ok(None) => {}
            Ok(Some(repository)) => {
                // Or git would take every file outside the current folder for deleted.
                if repository.top != project {
                    self.mounts.push(Mount::new(&repository.top, MountSource::ReadOnly));
                }
                if !self.is_hidden(&repository.common_folder) {
                    self.add_writable(&repository.common_folder)?;
                }
                self.repository = Some(repository);
            }
            Err(link) => self.notes.push(format!(
                "The repository that {link:?} names does not point back, so it was left out. \
                 If it is yours, pass its folder to --write."
            )),
        }
        Ok(())
    }

    fn add_writable(&mut self, real: &Path) -> anyhow::Result<()> {
        self.places.remember(real).context("cannot write to Postern's state folder")?;
        if matches!(self.source_at(real), Some(MountSource::Writable)) {
            return Ok(());
        }
        self.mounts.push(Mount::new(real, MountSource::Writable));
        if real.is_dir() {
            self.guard.roots.push(real.into());
        }
        Ok(())
    }

    fn add_flags(&mut self, flags: &RunFlags) -> anyhow::Result<()> {
        // An agent replaces the tokens in its login as they expire.
        let is_login = |path: &&PathBuf| Agent::all().iter().any(|agent| agent.has_login_at(path));
        let (logins, revealed): (Vec<_>, Vec<_>) = flags.reveal.iter().partition(is_login);
        for path in flags.write.iter().chain(logins) {
            let real = self.named_path(path)?;
            if matches!(self.source_at(&real), Some(MountSource::Writable)) {
                self.guard.exempt.extend((!self.guard.roots.contains(&real)).then_some(real));
            } else if !self.is_hidden(&real) {
                fs::metadata(&real).with_context(|| format!("cannot find {}", path.display()))?;
                self.add_writable(&real)?;
            }
        }
        for path in flags.read.iter().chain(revealed) {
            let real = self.named_path(path)?;
            fs::metadata(&real).with_context(|| format!("cannot find {}", path.display()))?;
            if !self.is_visible(&real) && !self.is_hidden(&real) {
                self.mounts.push(Mount::new(real, MountSource::Overlay));
            }
        }
        Ok(())
    }

    fn named_path(&mut self, path: &Path) -> anyhow::Result<PathBuf> {
        let real = self.places.resolve(path)?.real;
        let is_whole =
            real.parent().is_none() || KERNEL_FOLDERS.iter().any(|it| real == Path::new(it));
        ensure!(
            !is_whole && !real.starts_with("/proc"),
            "the sandbox has its own {}: name a path that holds only what the command needs",
            real.display()
        );
        if self.is_hidden(&real) {
            self.notes.push(format!("{real:?} stays hidden, whatever the flags say."));
        }
        self.link_to(path);
        Ok(real)
    }

    fn protect_what_the_host_obeys(&mut self, secrets: &Secrets) {
        let of_agents =
            Agent::all().iter().flat_map(|it| it.files.settings.iter().chain(&it.files.shown));
        let entries = KNOWN.settings.values().flatten().chain(&KNOWN.host.obeys).chain(of_agents);
        let mut paths: Vec<_> = entries.filter_map(|it| expand(it, &self.home)).collect();
        // A manager of dotfiles may link each file rather than its folder.
        let folders = KNOWN.host.obeys.iter().filter(|it| !it.ends_with("bin"));
        let inside = folders.filter_map(|it| fs::read_dir(expand(it, &self.home)?).ok());
        let links = inside.flatten().flatten();
        let links = links.filter(|it| it.file_type().is_ok_and(|kind| kind.is_symlink()));
        paths.extend(links.map(|it| it.path()));
        paths.extend(secrets.policies.iter().cloned());
        let commands = KNOWN.host.commands.iter().map(String::as_str);
        let commands: Vec<_> =
            commands.chain(Agent::all().iter().map(|agent| agent.name)).collect();
        for folder in search_path().into_iter().filter_map(|it| it.canonicalize().ok().or(Some(it)))
        {
            if self.is_writable(&folder) {
                paths.extend(commands.iter().map(|name| folder.join(name)));
            }
        }
        // `postern session` and the like look for a server there.
        paths.push(self.project.join("state/listeners.json"));
        paths.iter().for_each(|path| self.protect(path));
    }

    /// The path, and wherever it leads.
    fn protect(&mut self, path: &Path) {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let steps = ResolvedPath::of(&path).into_steps();
        let writable: Vec<_> = steps.filter(|it| self.is_writable(it)).collect();
        self.guard.protected.extend(writable);
    }

    /// Makes the symlinks on the way to a path in the sandbox too, and gives the real path.
    fn link_to(&mut self, path: &Path) -> Option<PathBuf> {
        let resolved = self.places.resolve(path).ok()?;
        for (link, target) in resolved.links {
            if !self.is_visible(&link) && !self.mounts.iter().any(|it| it.path == link) {
                self.mounts.push(Mount::new(link, MountSource::Link(target)));
            }
        }
        Some(resolved.real)
    }

    /// The mount that a real path is in.
    fn mount_at(&self, real: &Path) -> Option<&Mount> {
        let is_tree =
            |it: &&Mount| !matches!(it.source, MountSource::Link(_) | MountSource::Text(_));
        let around = self.mounts.iter().filter(is_tree).filter(|it| real.starts_with(&it.path));
        around.max_by_key(|it| it.path.as_os_str().len())
    }

    fn source_at(&self, real: &Path) -> Option<&MountSource> {
        self.mount_at(real).map(|mount| &mount.source)
    }

    /// Whether the sandbox sees the host's own file there.
    fn is_visible(&self, real: &Path) -> bool {
        match self.source_at(real) {
            Some(MountSource::Writable | MountSource::ReadOnly | MountSource::Overlay) => true,
            Some(_) => false,
            None => SYSTEM_FOLDERS.iter().any(|folder| real.starts_with(folder)),
        }
    }

    fn is_writable(&self, real: &Path) -> bool {
        matches!(self.source_at(real), Some(MountSource::Writable))
    }

    fn is_hidden(&self, real: &Path) -> bool {
        self.hidden.iter().any(|hidden| real.starts_with(hidden))
    }

    fn is_revealed(&self, real: &Path) -> bool {
        self.revealed.iter().any(|revealed| real.starts_with(revealed))
    }

    /// Where the host keeps a file of the sandbox's home: the folder, and the file's path below it.
    fn private_path(&self, real: &Path) -> Option<(&Path, PathBuf)> {
        let Mount { path, source: MountSource::Private(folder) } = self.mount_at(real)? else {
            return None;
        };
        Some((folder, folder.join(real.strip_prefix(path).ok()?)))
    }
}

fn check_project(project: &Path, home: &Path) -> anyhow::Result<()> {
    // `HOME` may have been pointed elsewhere.
    let recorded = nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten();
    let is_home = project == home || recorded.is_some_and(|user| user.dir == project);
    let mut others = SYSTEM_FOLDERS.iter().chain(&KERNEL_FOLDERS).chain(&FOLDERS_OF_HOMES);
    let is_system =
        others.any(|it| Path::new(it).starts_with(project)) || project.starts_with("/proc");
    ensure!(
        !is_home && !is_system,
        "the command could change everything in the folder that it starts in, which is {}.\n\
         Start it in a project's folder, as in `mkdir scratch && cd scratch`, and add what else it \
         needs with --read PATH or --write PATH",
        if is_home { "your home folder".into() } else { project.display().to_string() }
    );
    ensure!(home.parent().is_some(), "HOME is /: set it to a folder of your own");
    Ok(())
}

pub fn current_folder() -> anyhow::Result<PathBuf> {
    env::current_dir().context("cannot tell the current folder")
}

/// Such as `/dev/stdout`, or the shell's `>(…)`.
pub fn is_stream(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm") || path.starts_with("/proc")
}
