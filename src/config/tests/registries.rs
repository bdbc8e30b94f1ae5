use super::*;

fn limited(keys: &str) -> Permissions {
    let text = format!(
        "profile.p.services = 'it.*'\n[service.it]\npreset = 'registry'\nsecret = 'env:A'\n{keys}"
    );
    permissions(&config(&text), "p")
}

const LIMITS: &str = "hosts = 'r.test'
    registry = { repos = ['Acme/**', 'library/*', '!acme/secret'], push = 'acme/${tenant}/*' }";

#[test]
fn a_registry_is_held_to_its_repositories() {
    assert_decisions(
        &limited(&format!("{LIMITS}\noperations.rest = '/**'")),
        "GET https://r.test/v2/ +it => swap it.login
         GET https://r.test/v2/library/alpine/manifests/3 +it => swap it.pull
         GET https://r.test/v2/acme/a/b/c/blobs/sha256:00 +it => swap it.pull
         GET https://r.test/v2/acme/manifests/manifests/1 +it => swap it.pull
         GET https://r.test/v2/library/a/b/tags/list +it => not_allowed it.pull
         GET https://r.test/v2/other/app/manifests/1 => not_allowed it.pull
         GET https://r.test/v2/acme/secret/manifests/1 +it => not_allowed it.pull
         GET https://r.test/v2/acme/s%65cret/manifests/1/ +it => not_allowed it.pull
         GET https://r.test/v2/acme/Secret/manifests/1 +it => bad_request it.pull
         GET https://r.test/v2/acme/secret./manifests/1 +it => bad_request it.pull
         GET https://r.test/v2/acme%2Fsecret/manifests/1 +it => bad_request it.pull
         PUT https://r.test/v2/acme/acme/app/manifests/1 +it => swap it.push
         PUT https://r.test/v2/acme/other/app/manifests/1 +it => not_allowed it.push
         PATCH https://r.test/v2/library/alpine/blobs/uploads/7 +it => not_allowed it.push
         DELETE https://r.test/v2/library/alpine/manifests/3 +it => not_allowed it.delete",
    );
    assert_decisions(
        &limited("base_url = 'https://r.test/api/docker'\nregistry.repos = 'acme/app'"),
        "GET https://r.test/api/docker/v2/acme/app/manifests/1 +it => swap it.pull
         GET https://r.test/api/docker/v2/acme/other/manifests/1 +it => not_allowed it.pull",
    );
}

#[test]
fn a_mount_takes_no_blob_from_outside_the_repositories() {
    let (bytes, form) = ("application/octet-stream", "application/x-www-form-urlencoded");
    for (query, label, body, expected) in [
        ("", bytes, "from=other/app", "swap it.push"),
        ("", form, "", "swap it.push"),
        ("mount=x&from=library%2Falpine", bytes, "", "swap it.push"),
        ("mount=x&fr%6Fm=other/app", bytes, "", "not_allowed it.push"),
        ("mount=x&from=acme/secret", bytes, "", "not_allowed it.push"),
        ("mount=x&from=acme/../other", bytes, "", "not_allowed"),
        ("mount=x&from=library/alpine&from=other/app", bytes, "", "not_allowed"),
        ("mount=x", bytes, "", "not_allowed"),
        ("a=b;mount=x;from=other/app", bytes, "", "bad_request"),
        ("", form, "mount=x&from=other/app", "bad_request"),
    ] {
        let request = format!("POST https://r.test/v2/acme/acme/app/blobs/uploads/?{query} +it");
        let (_, verdict) =
            decide_reading(&limited(LIMITS), &request, ("content-type", label), body);
        assert_eq!(word(&verdict), expected, "{query} {body}");
    }
}

#[test]
fn limits_that_would_not_hold_are_refused_with_the_cause() {
    for (keys, cause) in [
        ("preset = 'ghcr'; registry.repos = 'acme/app:1'", "with no host or tag"),
        ("preset = 'ghcr'; registry.repos = ['*', '!ghcr.io/acme/a']", "with no host"),
        ("preset = 'docker-hub'; registry.push = 'docker.io/acme/*'", "with no host"),
        ("hosts = 'r.test'; registry.repos = 'acme/*'", "limits nothing"),
        ("preset = 'ghcr'; registry.repos = 'a'; operations.pull = 'GET /v2/**'", "for `pull`"),
        ("preset = 'ghcr'; registry.repos = 'a'; operations.x = '/v2/{name+}/x'", "for `x`"),
    ] {
        let text = format!("[service.it]\nsecret = 'env:A'\n{}", keys.replace(';', "\n"));
        let problems = Config::from_toml(&text, Path::new("postern.toml")).err().unwrap();
        assert!(problems.to_string().contains(cause), "{problems}");
    }
    // A mirror has other registries' names in its own.
    limited("hosts = 'r.test'\nregistry.repos = 'docker.io/library/*'");
}
