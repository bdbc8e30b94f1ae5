//! The DNS answers that name sessions' tunnels. They are not stored, so an upgrade hands them over.

use std::net::IpAddr;
use std::sync::mpsc::{Receiver, sync_channel};

use serde::{Deserialize, Serialize};

use super::{Session, Sessions};
use crate::domain::{HostName, SessionId};

const MAX_QUEUED: usize = 16_384;

#[derive(Serialize, Deserialize)]
pub struct DnsAnswer {
    session: SessionId,
    name: String,
    address: IpAddr,
}

impl DnsAnswer {
    fn new(session: &Session, name: &HostName, address: IpAddr) -> Self {
        Self { session: session.record().id.clone(), name: name.to_string(), address }
    }
}

impl Sessions {
    pub fn remember_answer(&self, session: &Session, name: &HostName, addresses: &[IpAddr]) {
        session.remember(name, addresses);
        if let Some(follower) = &*self.answer_follower.lock() {
            for address in addresses {
                let _ = follower.try_send(DnsAnswer::new(session, name, *address));
            }
        }
    }

    /// Those given so far, and those still to come.
    pub fn follow_answers(&self) -> (Vec<DnsAnswer>, Receiver<DnsAnswer>) {
        let (follower, later) = sync_channel(MAX_QUEUED);
        *self.answer_follower.lock() = Some(follower);
        let mut given = Vec::new();
        for session in self.all() {
            let answers = session.answers().into_iter();
            given.extend(answers.map(|(address, name)| DnsAnswer::new(&session, &name, address)));
        }
        (given, later)
    }

    pub fn adopt_answers(&self, answers: Vec<DnsAnswer>) {
        for DnsAnswer { session, name, address } in answers {
            if let (Some(session), Ok(name)) = (self.session(session.as_str()), name.parse()) {
                self.remember_answer(&session, &name, &[address]);
            }
        }
    }
}
