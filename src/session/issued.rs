//! The latest tokens that services have issued to a session, as far as this node has seen them. They
//! are kept only to be masked: a placeholder holds its own token.

use std::sync::Arc;

use super::Session;
use crate::credential::{MAX_ISSUED, MAX_ISSUED_BYTES, Scrubber};
use crate::domain::Secret;
use crate::resources::Allocation;

/// Those of one service.
pub(super) struct RecentTokens {
    service: Arc<str>,
    /// The oldest first.
    tokens: Vec<Secret>,
    scrubber: Arc<Scrubber>,
    has_evicted: bool,
    memory: Allocation,
}

impl Session {
    pub fn issued_scrubber(&self, service: &str) -> Option<Arc<Scrubber>> {
        let all = self.issued.lock();
        all.iter().find(|it| &*it.service == service).map(|it| it.scrubber.clone())
    }

    /// Gives a scrubber that knows these tokens, however many there are, and the latest before them.
    pub fn remember_issued(&self, service: &Arc<str>, tokens: &[Secret]) -> Arc<Scrubber> {
        let mut all = self.issued.lock();
        let place = all.iter().position(|it| it.service == *service).unwrap_or_else(|| {
            all.push(RecentTokens {
                service: service.clone(),
                tokens: Vec::new(),
                scrubber: Arc::new(Scrubber::new(&[])),
                has_evicted: false,
                memory: self.quota.memory(),
            });
            all.len() - 1
        });
        let recent = &mut all[place];
        if !tokens.iter().all(|token| recent.tokens.iter().any(|known| is_same(known, token))) {
            recent.add(tokens);
        }
        recent.scrubber.clone()
    }
}

impl RecentTokens {
    fn add(&mut self, new: &[Secret]) {
        self.tokens.retain(|known| !new.iter().any(|token| is_same(known, token)));
        let mut older = self.tokens.len();
        for token in new {
            if !self.tokens[older..].iter().any(|known| is_same(known, token)) {
                self.tokens.push(token.clone());
            }
        }
        let bytes = |tokens: &[Secret]| tokens.iter().map(|it| it.expose().len()).sum::<usize>();
        while older > 0
            && (self.tokens.len() > MAX_ISSUED || bytes(&self.tokens) > MAX_ISSUED_BYTES)
        {
            self.tokens.remove(0);
            (older, self.has_evicted) = (older - 1, true);
        }
        let scrubber = Scrubber::new(&self.tokens);
        // A new scrubber forgets the guesses that were timed, and a sandbox could have any number made.
        if self.has_evicted {
            scrubber.stop_sampling();
        }
        self.memory.set(bytes(&self.tokens) + scrubber.memory());
        self.scrubber = Arc::new(scrubber);
    }
}

fn is_same(a: &Secret, b: &Secret) -> bool {
    a.is(b.expose().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credential::ScrubStream;
    use crate::domain::{SessionRecord, Time, random_bytes};
    use crate::resources::ResourceKind;

    #[test]
    fn the_latest_tokens_are_masked_and_their_memory_is_bounded_and_counted() {
        let session = Session::new(Arc::new(SessionRecord::plain("a")), Time::now());
        let is_masked = |service: &str, token: &Secret| {
            let mut scrub = ScrubStream::default();
            session.issued_scrubber(service).into_iter().for_each(|it| scrub.add(it));
            scrub.masked(token.expose().as_bytes()).is_some()
        };
        let new = |_| Secret::new(hex::encode(random_bytes::<20>()));
        let (tokens, mut used) = (Vec::from_iter((0..4 * MAX_ISSUED).map(new)), Vec::new());
        for token in &tokens {
            let scrubber = session.remember_issued(&"hub".into(), &[token.clone(), token.clone()]);
            assert!(Arc::ptr_eq(
                &scrubber,
                &session.remember_issued(&"hub".into(), std::slice::from_ref(token))
            ));
            used.push(session.quota.used(ResourceKind::Memory));
        }
        let (older, latest) = tokens.split_at(3 * MAX_ISSUED);
        assert!(latest.iter().all(|it| is_masked("hub", it) && !is_masked("ghcr", it)));
        assert!(!older.iter().any(|it| is_masked("hub", it)));
        assert!(used[0] > 0 && used.iter().all(|it| *it < 2 * used[MAX_ISSUED]), "{used:?}");
    }
}
