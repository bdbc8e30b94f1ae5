//! The TLS stream. The first byte picks the side, the version and whether there is a handshake, and
//! the second how the bytes are split. The rest is sent as it is, or says what the peer does.

#![no_main]

use std::io::Write;
use std::sync::{Arc, LazyLock};

use postern::socket::{Socket, tls};
use postern_fuzz::block_on;
use rcgen::{CertificateParams, KeyPair};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group::X25519};
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, Connection, RootCertStore, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// More than the stream's buffer, and no more, so that a long input stays quick.
const MAX_PLAINTEXT: usize = 140_000;
const MAX_STEPS: usize = 300;
/// rustls takes more in a row for an attack, and fails the connection.
const MAX_KEY_UPDATES: usize = 32;

static TEXT: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..MAX_PLAINTEXT + (1 << 16)).map(|at| (at % 251) as u8).collect());

/// rustls cannot copy a connection, so each input has a handshake. These make it a cheap one.
static CONFIGS: LazyLock<[(Arc<ClientConfig>, Arc<ServerConfig>); 2]> = LazyLock::new(|| {
    let key = KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let cert = CertificateParams::new(["a.test".into()]).unwrap().self_signed(&key).unwrap();
    let provider = CryptoProvider { kx_groups: vec![X25519], ..default_provider() };
    let provider = Arc::new(provider);
    [&TLS12, &TLS13].map(|version| {
        let mut roots = RootCertStore::empty();
        roots.add(cert.der().clone()).unwrap();
        let client = ClientConfig::builder_with_provider(provider.clone());
        let client = client.with_protocol_versions(&[version]).unwrap();
        let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
        let server = ServerConfig::builder_with_provider(provider.clone());
        let server = server.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let server = server.with_single_cert(vec![cert.der().clone()], key).unwrap();
        let mut client = client.with_root_certificates(roots).with_no_client_auth();
        // Or one input would change the handshake of the next.
        client.resumption = Resumption::disabled();
        (client.into(), server.into())
    })
});

struct Side {
    is_server: bool,
    version: usize,
}

impl Side {
    async fn ours(&self, pipe: DuplexStream) -> std::io::Result<Socket> {
        let (client, server) = CONFIGS[self.version].clone();
        match self.is_server {
            true => tls::accept(Socket::new(pipe), server).await,
            false => Ok(tls::connect(Socket::new(pipe), client, name()).await?.0),
        }
    }

    async fn theirs(&self, pipe: DuplexStream) -> (DuplexStream, Connection) {
        let (client, server) = CONFIGS[self.version].clone();
        if self.is_server {
            let stream = TlsConnector::from(client).connect(name(), pipe).await.unwrap();
            let (pipe, connection) = stream.into_inner();
            return (pipe, connection.into());
        }
        let (pipe, connection) = TlsAcceptor::from(server).accept(pipe).await.unwrap().into_inner();
        (pipe, connection.into())
    }
}

fn name() -> ServerName<'static> {
    "a.test".try_into().unwrap()
}

#[derive(Default)]
struct Sent {
    plaintext: Vec<u8>,
    records: Vec<u8>,
    is_closed: bool,
    is_damaged: bool,
}

/// Each step is an action and a number.
fn play(mut peer: Connection, mut steps: &[u8]) -> Sent {
    let (mut sent, mut key_updates) = (Sent::default(), 0);
    peer.set_buffer_limit(None);
    for _ in 0..MAX_STEPS {
        let [action, high, low, rest @ ..] = steps else { break };
        if sent.is_closed || sent.plaintext.len() >= MAX_PLAINTEXT {
            break;
        }
        steps = rest;
        let number = usize::from(u16::from_be_bytes([*high, *low]));
        match action % 8 {
            0 if key_updates < MAX_KEY_UPDATES => {
                key_updates += usize::from(peer.refresh_traffic_keys().is_ok());
            }
            1 => {
                peer.send_close_notify();
                sent.is_closed = true;
            }
            2 if !sent.records.is_empty() => {
                let at = number % sent.records.len();
                (sent.records[at], sent.is_damaged) = (!sent.records[at], true);
            }
            3 => {
                sent.records.extend(steps.split_off(..number.min(steps.len())).unwrap());
                sent.is_damaged = true;
            }
            action => {
                let length = if action == 4 { number } else { number % 64 };
                let text = &TEXT[sent.plaintext.len()..][..length];
                peer.writer().write_all(text).unwrap();
                sent.plaintext.extend(text);
            }
        }
        while peer.wants_write() {
            peer.write_tls(&mut sent.records).unwrap();
        }
    }
    sent
}

/// Writes in pieces, lets the reader run after each, and then ends its half of the pipe.
async fn feed(pipe: &mut DuplexStream, bytes: &[u8], split: u8) {
    let size = (1 + usize::from(split).pow(2)).max(bytes.len() / 100);
    for piece in bytes.chunks(size) {
        let _ = pipe.write_all(piece).await;
        tokio::task::yield_now().await;
    }
    let _ = pipe.shutdown().await;
}

async fn run(mode: u8, split: u8, input: &[u8]) {
    let side = Side { is_server: mode & 1 == 0, version: usize::from(mode >> 1 & 1) };
    let (near, mut far) = duplex(1 << 20);
    if mode & 4 == 0 {
        let (ours, ()) = tokio::join!(side.ours(near), feed(&mut far, input, split));
        return assert!(ours.is_err(), "no handshake succeeds without the keys");
    }
    let (ours, (mut far, peer)) = tokio::join!(side.ours(near), side.theirs(far));
    let (mut ours, sent) = (ours.unwrap(), play(peer, input));
    let mut received = Vec::<u8>::new();
    let read = async {
        let mut buffer = vec![0; 64 << (mode >> 5)];
        loop {
            match ours.read(&mut buffer).await {
                Ok(0) => return true,
                Ok(count) => received.extend(&buffer[..count]),
                Err(_) => return false,
            }
            // A write in the middle of a record must not disturb it.
            if mode & 8 != 0 {
                let _ = ours.write_all(b"x").await;
            }
        }
    };
    let (is_clean, ()) = tokio::join!(read, feed(&mut far, &sent.records, split));
    assert!(sent.plaintext.starts_with(&received), "only what was sent arrives");
    assert!(!is_clean || sent.is_closed, "only close_notify is a clean end");
    assert!(received == sent.plaintext || (sent.is_damaged && !is_clean), "nothing is lost");
    assert!(is_clean == sent.is_closed || sent.is_damaged);
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [mode, split, input @ ..] = data else { return };
    block_on(run(*mode, *split, input));
});
