//! What works without Postern works through it. `tests/clients/differential` has real clients.

mod certificates;
mod codings;
mod connections;
mod heads;
mod names;

use bytes::Bytes;

use super::*;

const ALLOW_OPEN: &str = "allow = [\"open.test\"]\n";
/// One with a secret, and one without.
const HOSTS: [&str; 2] = ["api.test", "open.test"];

/// An HTTP/1 origin that responds to each head with the bytes that `respond` gives. It then closes
/// TCP, after a `close_notify` unless the path has `abrupt` in it.
async fn scripted(world: &World, respond: impl Fn(&str) -> String + Clone + Send + Sync + 'static) {
    let serve = move |mut stream: TlsStream| {
        let respond = respond.clone();
        async move {
            let head = read_head(&mut stream).await;
            stream.write_all(respond(&head).as_bytes()).await.and(stream.flush().await).ok();
            match head.contains("abrupt") {
                true => stream.get_mut().0.shutdown().await.ok(),
                false => stream.shutdown().await.ok(),
            };
            stream.get_mut().0.read_to_end(&mut Vec::new()).await.ok();
        }
    };
    world.tls_origin(&HOSTS, 443, serve).await;
}

fn target(head: &str) -> &str {
    head.split(' ').nth(1).unwrap()
}

/// nginx with its defaults, at port 443 of new addresses for these names.
async fn nginx(world: &World, names: &[&str], server: &str) -> (Process, Addresses) {
    let (at, identity, dir) = (world.addresses(names), world.ca.issue(&HOSTS), world.dir.display());
    world.write("nginx.pem", identity.cert + &identity.key);
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path {dir}/tmp;")).concat();
    let config = format!(
        "daemon off; master_process off; user root; pid {dir}/nginx.pid; events {{}}
         http {{ access_log off; {temporary}
           server {{ listen {}:443 ssl http2;
             ssl_certificate {dir}/nginx.pem; ssl_certificate_key {dir}/nginx.pem; {server} }} }}",
        at.v4
    );
    let mut command = world.internet.command("nginx");
    let mut nginx =
        world.spawn(command.args(["-e", "stderr", "-c"]).arg(world.write("nginx.conf", config)));
    nginx.until_listening(format!("{}:443", at.v4)).await;
    (nginx, at)
}

/// Checks that a refusal names its cause in words, and gives its fix.
#[track_caller]
fn fix_of(reply: &Reply, cause: &str) -> String {
    let (message, fix) = (reply.json()["message"].clone(), reply.json()["fix"].clone());
    let message = message.as_str().unwrap();
    assert!(message.contains(cause), "{message}");
    let debug = fancy_regex::Regex::new(r"[a-z][A-Z][a-z]{3}|\w\(|\{|os error").unwrap();
    assert!(!debug.is_match(message).unwrap(), "{message}");
    fix.as_str().unwrap_or_else(|| panic!("no fix for: {message}")).into()
}

/// The rule that a fix advises.
#[track_caller]
fn tunnel_rule(fix: &str) -> String {
    assert!(fix.contains("to `tunnel`"), "{fix}");
    format!("tunnel = [\"{}\"]\n", fix.split('"').nth(1).unwrap())
}
