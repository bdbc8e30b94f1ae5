//! Dividing the process's memory and descriptors.

use nix::sys::resource::{Resource, getrlimit};

use crate::config::Config;
use crate::resources::ResourceKind::{Descriptors, Memory};
use crate::resources::{NODE, host};
use crate::upstream::IDLE_CONNECTIONS;

/// Where the machine's memory cannot be read.
const FALLBACK_MEMORY: usize = 2 << 30;
/// The most connections that are not yet any session's.
const MAX_PENDING: usize = 4096;
/// Each can hold half of this for its TLS handshake.
const MEMORY_FOR_EACH_PENDING: usize = 256 << 10;
/// For the store, the vault, reloads and the admin API, with a 32nd of the limit on top.
const OWN_DESCRIPTORS: usize = 32;
const DESCRIPTORS_FOR_EACH_WORKER: usize = 4;

/// By default sessions get half. The rest is for Postern's own state, the kernel's socket buffers
/// and what the allocator has yet to give back.
pub fn set_memory(config: &Config) {
    let default = || host::memory().map_or(FALLBACK_MEMORY, |all| all / 2);
    let limit = config.max_memory.unwrap_or_else(default);
    NODE.set_limit(Memory, limit);
    IDLE_CONNECTIONS.set_limit(Memory, limit / 8);
}

/// Call it after [`set_memory`]. Gives how many connections may be pending.
pub fn set_descriptors(workers: usize) -> nix::Result<usize> {
    let all = usize::try_from(getrlimit(Resource::RLIMIT_NOFILE)?.0).unwrap_or(usize::MAX / 2);
    let open = std::fs::read_dir("/proc/self/fd").map_or(OWN_DESCRIPTORS, Iterator::count);
    let own = open + OWN_DESCRIPTORS + all / 32 + workers * DESCRIPTORS_FOR_EACH_WORKER;
    let pending = MAX_PENDING.min(all / 4).min(NODE.limit(Memory) / MEMORY_FOR_EACH_PENDING);
    let limit = all.saturating_sub(own + pending).max(all / 8);
    NODE.set_limit(Descriptors, limit);
    IDLE_CONNECTIONS.set_limit(Descriptors, limit / 8);
    Ok(pending)
}
