//! A session's open requests and tunnels, and the limits on them.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::active::{ActiveState, Session, StreamEntry, check, gone, over};
use super::limits::Quota;
use super::{Caller, SessionSnapshot};
use crate::domain::{Grant, Refusal};
use crate::policy::{Intent, Profile};
use crate::resources::ResourceKind::{Descriptors, Memory};
use crate::resources::{Allocation, Fill};
use crate::scheduler;

/// HTTP/2 puts many requests on a connection, so those have a limit too.
const STREAMS_PER_CONNECTION: usize = 4;
/// What a request is counted as: its state, and one chunk of its response with the buffers for it.
const REQUEST_MEMORY: usize = 64 << 10;

/// Moves a [`Stream`] to another task. It means something only while that stream lives.
#[derive(Clone)]
pub struct StreamHandle {
    session: Arc<Session>,
    key: usize,
}

/// One of a session's requests or tunnels.
pub struct Stream {
    pub session: Arc<Session>,
    key: usize,
    /// Its memory, and the descriptor of an upstream connection that is not the pool's.
    held: Mutex<[Allocation; 2]>,
}

impl Caller {
    /// Starts a request or a tunnel in the calling task. The inner refusal is for a limit.
    /// Without `takes_stream`, it is exempt from the limit on streams.
    pub fn open(
        self,
        takes_stream: bool,
    ) -> Result<(Arc<SessionSnapshot>, Result<Stream, Refusal>), Refusal> {
        self.session.own_current_task();
        let mut state = self.session.state.lock();
        let honoured = |snapshot: &Arc<SessionSnapshot>| {
            self.token.is_none_or(|token| snapshot.honours(token))
        };
        let snapshot = state.snapshot.clone().filter(honoured).ok_or_else(gone)?;
        let profile = &snapshot.permissions.profile;
        let too_fast = |rate: &u32| {
            self.session.requests.reserve(Quota::each_second(*rate), Instant::now()).is_none()
        };
        // These limits come first, so that a request that they refuse uses none of the rate.
        let mut memory = self.session.quota.memory();
        let has_space = match takes_stream {
            true => (state.check_stream_limit(profile))
                .and_then(|()| memory.reserve(REQUEST_MEMORY, Fill::All)),
            false => Ok(()),
        };
        let key = has_space.and_then(|()| {
            let Some(rate) = profile.requests_per_second.filter(too_fast) else {
                return Ok(state.open_stream(self.token));
            };
            Err(over(
                format!("{rate} requests a second"),
                "requests_per_second",
                profile.name_in_config(),
            ))
        });
        drop(state);
        let held = Mutex::new([memory, Allocation::descriptors()]);
        Ok((snapshot, key.map(|key| Stream { session: self.session, key, held })))
    }
}

impl ActiveState {
    fn check_stream_limit(&self, profile: &Profile) -> Result<(), Refusal> {
        let limit = profile.max_connections as usize * STREAMS_PER_CONNECTION;
        if self.streams.len() >= limit {
            return Err(over(
                format!("{limit} requests open"),
                "max_connections",
                profile.name_in_config(),
            ));
        }
        Ok(())
    }

    fn open_stream(&mut self, token: Option<u32>) -> usize {
        self.streams.insert(StreamEntry {
            abort_handle: scheduler::current(),
            token,
            intent: None,
            grants: Box::default(),
        })
    }
}

impl Stream {
    /// Counts more memory for as long as the stream lasts.
    pub fn reserve_memory(&self, bytes: usize, fill: Fill) -> Result<(), Refusal> {
        let memory = &mut self.held.lock()[Memory as usize];
        memory.reserve(memory.amount() + bytes, fill)
    }

    /// Counts the upstream connection of a tunnel or a WebSocket.
    pub fn reserve_descriptor(&self) -> Result<(), Refusal> {
        let descriptor = &mut self.held.lock()[Descriptors as usize];
        *descriptor = self.session.quota.descriptors();
        descriptor.reserve(1, Fill::All)
    }

    /// Who opened it.
    pub fn caller(&self) -> Caller {
        let token = self.session.state.lock().streams[self.key].token;
        Caller { session: self.session.clone(), token }
    }

    /// From here on, the stream is aborted if a new snapshot refuses `intent`. `evaluated_by`
    /// has allowed it, with these grants.
    pub fn register_intent(
        &self,
        intent: Intent,
        grants: &[Arc<Grant>],
        evaluated_by: &Arc<SessionSnapshot>,
    ) -> Result<(), Refusal> {
        let state = &mut *self.session.state.lock();
        let snapshot = state.snapshot.as_ref().ok_or_else(gone)?;
        if !Arc::ptr_eq(snapshot, evaluated_by) {
            check(&intent, grants, snapshot)?;
        }
        let entry = &mut state.streams[self.key];
        (entry.intent, entry.grants) = (Some(intent), grants.into());
        Ok(())
    }

    pub fn was_aborted(&self) -> bool {
        self.stream_handle().was_aborted()
    }

    pub fn stream_handle(&self) -> StreamHandle {
        StreamHandle { session: self.session.clone(), key: self.key }
    }
}

impl StreamHandle {
    pub fn was_aborted(&self) -> bool {
        self.session
            .state
            .lock()
            .streams
            .get(self.key)
            .is_none_or(|it| it.abort_handle.is_aborted())
    }

    /// Makes the calling task the one to abort. False if the stream has been aborted already.
    pub fn take_over(&self) -> bool {
        let mut state = self.session.state.lock();
        let open = state.streams.get_mut(self.key).filter(|open| !open.abort_handle.is_aborted());
        open.map(|open| open.abort_handle = scheduler::current()).is_some()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.session.state.lock().streams.remove(self.key);
    }
}
