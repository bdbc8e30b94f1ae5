//! One value for each thread, so that the threads that serve requests never wait for each other.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, MutexGuard};

const SHARDS: usize = 64;

pub struct Sharded<T>(Box<[Shard<T>]>);

/// Aligned so that no two shards share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard<T>(Mutex<T>);

impl<T: Default> Default for Sharded<T> {
    fn default() -> Self {
        Self(std::iter::repeat_with(Shard::default).take(SHARDS).collect())
    }
}

impl<T> Sharded<T> {
    pub fn local(&self) -> MutexGuard<'_, T> {
        self.at(Self::local_index())
    }

    pub fn at(&self, index: usize) -> MutexGuard<'_, T> {
        self.0[index].0.lock()
    }

    pub fn local_index() -> usize {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS);
        INDEX.with(|index| *index)
    }

    /// Locks one shard at a time.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(|shard| shard.0.lock())
    }
}
