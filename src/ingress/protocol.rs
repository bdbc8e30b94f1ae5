//! Protocol detection: it peeks at a client's first bytes, and leaves them to be read again.

use std::io;
use std::time::Duration;

use rustls::server::{Accepted, Acceptor};

use crate::domain::HostName;
use crate::socket::Socket;

/// For the first bytes, and again for the rest of a handshake.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);

const TLS_HANDSHAKE: u8 = 0x16;
/// Post-quantum key shares make for about 2 KiB.
const MAX_HELLO: usize = 32 << 10;
const MAX_METHOD: usize = 32;

pub enum Protocol {
    Tls(Box<Accepted>),
    BrokenTls(String),
    Http,
    Other,
}

impl Protocol {
    pub async fn read(socket: &mut Socket) -> io::Result<Self> {
        loop {
            let seen = socket.peeked();
            let method = seen.iter().take_while(|b| b.is_ascii_alphabetic() || **b == b'-').count();
            match seen.get(method) {
                Some(&TLS_HANDSHAKE) if method == 0 => {
                    return Box::pin(Self::read_hello(socket)).await;
                }
                Some(b' ') if method > 0 => return Ok(Self::Http),
                None if method <= MAX_METHOD => socket.peek_more().await?,
                _ => return Ok(Self::Other),
            }
        }
    }

    pub fn is_tls(socket: &Socket) -> bool {
        Self::starts_tls(socket.peeked())
    }

    pub fn starts_tls(bytes: &[u8]) -> bool {
        bytes.first() == Some(&TLS_HANDSHAKE)
    }

    async fn read_hello(socket: &mut Socket) -> io::Result<Self> {
        let (mut acceptor, mut fed) = (Acceptor::default(), 0);
        while fed <= MAX_HELLO {
            if fed == socket.peeked().len() {
                socket.peek_more().await?;
            }
            fed += acceptor.read_tls(&mut &socket.peeked()[fed..])?;
            match acceptor.accept() {
                Ok(Some(hello)) => return Ok(Self::Tls(Box::new(hello))),
                Ok(None) => {}
                Err((error, _)) => return Ok(Self::BrokenTls(crate::tls::explain(&error))),
            }
        }
        Ok(Self::BrokenTls("the ClientHello is too long".into()))
    }

    /// The SNI. One that is not a host name makes the hello a broken one.
    pub fn server_name(&mut self) -> Option<HostName> {
        let Self::Tls(hello) = self else { return None };
        let name = hello.client_hello().server_name()?.parse::<HostName>();
        name.map_err(|why| *self = Self::BrokenTls(why.0)).ok()
    }
}
