//! The built-in lists, each by itself.

use super::*;
use crate::config::lists;

/// A list, then requests of its tool, redirects included. Those that no real client makes in
/// `tests/clients` come from the tool's source, or from what the registry is known to send.
const JOBS: &str = "
    @alpine
    GET dl-cdn.alpinelinux.org/alpine/v3.22/main/x86_64/APKINDEX.tar.gz
    @conda
    GET conda.anaconda.org/bioconda/noarch/repodata.json.zst
    GET binstar-cio-packages-prod.s3.amazonaws.com/5a1b/6c2d
    GET conda-mapping.prefix.dev/compressed-v0/compressed_mapping.json
    @crates
    GET crates.io/api/v1/crates?q=serde
    GET crates.io/api/v1/crates/serde/1.0.0/download
    @debian
    GET cdn-fastly.deb.debian.org/debian/dists/stable/InRelease
    GET metadata.ftp-master.debian.org/changelogs/main/c/curl/curl_8_changelog
    @docker
    GET registry-1.docker.io/v2/
    GET auth.docker.io/token?scope=repository:library/alpine:pull
    HEAD registry-1.docker.io/v2/library/alpine/manifests/latest
    GET production.cloudfront.docker.com/registry-v2/docker/registry/v2/blobs/sha256/e2/e2/data
    @ecr-public
    GET public.ecr.aws/token/?service=public.ecr.aws
    GET d2glxqk2uabbnd.cloudfront.net/v2/a/b
    @ghcr
    GET ghcr.io/token?scope=repository:a/b:pull
    GET pkg-containers.githubusercontent.com/ghcr1/blobs/sha256:ab
    @github
    POST github.com/a/b.git/info/lfs/objects/batch
    GET github-cloud.githubusercontent.com/alambic/media/1/c0/36/c036
    GET media.githubusercontent.com/media/a/b/main/large.bin
    GET github.com/a/b/releases/latest
    GET github.com/a/b/releases/tag/v1
    GET github.com/a/b/releases/latest/download/b.tar.gz
    GET api.github.com/repos/a/b/releases/latest
    @go
    GET sum.golang.org/lookup/example.com/a@v1.0.0
    GET vuln.go.dev/index/modules.json.gz
    GET dl.google.com/go/go1.26.0.linux-amd64.tar.gz
    @gradle
    GET github.com/gradle/gradle-distributions/releases/download/v9.3.1/gradle-9.3.1-bin.zip
    GET release-assets.githubusercontent.com/github-production-release-asset/1/a
    GET repo.maven.apache.org/maven2/a/b/1/b-1.pom
    @huggingface
    POST huggingface.co/api/models/a/b/paths-info/refs%2Fpr%2F1
    POST huggingface.co/api/datasets/squad/paths-info/main
    POST huggingface.co/datasets/a/b.git/info/lfs/objects/batch
    GET cas-server.xethub.hf.co/v1/reconstructions/ab
    GET us.aws.cdn.hf.co/xet-bridge-us/a/b
    @maven
    GET repo1.maven.org/maven2/a/b/maven-metadata.xml
    @mcr
    GET westus2.data.mcr.microsoft.com/01031d-h36f//docker/registry/v2/blobs/sha256/1b/1b/data
    @node
    GET nodejs.org/dist/index.json
    GET nodejs.org/dist/v24.0.0/node-v24.0.0-linux-x64.tar.xz
    @npm
    POST registry.yarnpkg.com/-/npm/v1/security/audits
    GET tuf-repo-cdn.sigstore.dev/timestamp.json
    GET nodejs.org/download/release/v24.0.0/node-v24.0.0-headers.tar.gz
    @nuget
    GET azuresearch-usnc.nuget.org/query?q=json
    @playwright
    GET playwright.download.prss.microsoft.com/dbazure/download/playwright/builds/webkit/1/a.zip
    @pypi
    GET pypi.org/pypi/six/1.16.0/json
    @quay
    GET quay.io/v2/auth?service=quay.io
    GET cdn01.quay.io/quayio-production-s3/sha256/5c/5c1b
    @rubygems
    GET index.rubygems.org/info/rake
    @rustup
    GET sh.rustup.rs/
    GET static.rust-lang.org/dist/channel-rust-stable.toml.sha256
    @ubuntu
    GET us-east-1.ec2.ports.ubuntu.com/ubuntu-ports/dists/noble/InRelease
    GET changelogs.ubuntu.com/changelogs/pool/main/c/curl/curl_8/changelog
    @uv
    GET downloads.python.org/pypy/pypy3.11-v7.3.20-linux64.tar.bz2
    POST api.osv.dev/v1/querybatch
";

const NEVER: &str = "
    PUT registry.npmjs.org/x
    POST registry.npmjs.org/-/stage/package/x
    POST registry.npmjs.org/-/npm/v1/tokens
    PUT crates.io/api/v1/crates/new
    POST upload.pypi.org/legacy/
    POST rubygems.org/api/v1/gems
    PUT www.nuget.org/api/v2/package
    POST github.com/a/b.git/git-receive-pack
    POST github.com/a/b.git/info/lfs/locks
    PUT github-cloud.s3.amazonaws.com/alambic/media/1
    POST api.github.com/repos/a/b/releases
    POST registry-1.docker.io/v2/a/b/blobs/uploads/
    PUT ghcr.io/v2/a/b/manifests/latest
    POST huggingface.co/api/models/a/b/commit/main
    POST huggingface.co/api/models/a/b/commit/paths-info/main
    POST huggingface.co/api/models/a%2Fb/commit/paths-info/main
    POST huggingface.co/api/models/a/paths-info/discussions
    POST huggingface.co/a/b.git/git-receive-pack
    POST cas-server.xethub.hf.co/v1/xorbs/default/ab
    GET storage.googleapis.com/an-outsiders-bucket/x
";

#[test]
fn each_list_covers_its_tools_job_alone() {
    for job in JOBS.split("    @").skip(1) {
        let (name, requests) = job.split_once('\n').unwrap();
        let permissions = permissions(&config(&format!("profile.p.allow = '@{name}'")), "p");
        for request in requests.lines() {
            assert_eq!(
                word(&evaluate(&permissions, &facts(request))),
                "forward",
                "@{name}: {request}"
            );
        }
    }
}

#[test]
fn all_lists_together_publish_nothing() {
    let all: Vec<String> = lists().keys().map(|name| format!("@{name}")).collect();
    let permissions = permissions(&config(&format!("profile.p.allow = {all:?}")), "p");
    for request in NEVER.trim().lines() {
        let inspected =
            Facts { inspections: vec![(Inspector::Git, Details::default())], ..facts(request) };
        assert_eq!(word(&evaluate(&permissions, &inspected)), "not_allowed", "{request}");
    }
    for rule in permissions.profile.allow.rules() {
        let methods = rule.methods.to_string();
        assert!(methods == "GET,HEAD" || (methods == "POST" && rule.path.is_some()), "{rule:?}");
        assert!(!rule.site.host.is_publicly_registrable(), "{rule:?}");
    }
}
