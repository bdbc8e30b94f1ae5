//! Following writers with inotify. It needs only read access, and misses what came before it began.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};
use parking_lot::Mutex;

static WRITERS: LazyLock<Option<Mutex<Writers>>> = LazyLock::new(|| {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
    let inotify = inotify.inspect_err(|error| {
        tracing::warn!("a half-written file of another user may be read: inotify: {error}");
    });
    Some(Mutex::new(Writers { inotify: inotify.ok()?, open: HashMap::new(), moving: None }))
});

struct Writers {
    inotify: Inotify,
    /// By a file's own watch, or by its folder's and its name.
    open: HashMap<(WatchDescriptor, Option<OsString>), Progress>,
    /// The cookie of a rename that has begun, for a file that is open.
    moving: Option<(u32, Progress)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// A new link is reported in the same way, and is never closed.
    Created,
    Written,
}

pub fn follow_folder(folder: &Path) {
    WRITERS.as_ref().and_then(|writers| writers.lock().watch(folder));
}

/// Call it often, so that the kernel's queue does not overflow.
pub fn read_events() {
    WRITERS.iter().for_each(|writers| writers.lock().read_events());
}

pub fn has_writer(real: &Path) -> bool {
    let Some(mut writers) = WRITERS.as_ref().map(Mutex::lock) else { return false };
    // The folder shows a file that is new, and the file itself a write through another mount.
    let by_folder = real.parent().and_then(|folder| writers.watch(folder));
    let by_folder = by_folder.map(|watch| (watch, real.file_name().map(Into::into)));
    let by_file = writers.watch(real).map(|watch| (watch, None));
    writers.read_events();
    let is_empty = || real.metadata().is_ok_and(|file| file.len() == 0);
    let mut seen = by_folder.iter().chain(&by_file).filter_map(|key| writers.open.get(key));
    seen.any(|progress| *progress == Progress::Written || is_empty())
}

impl Writers {
    fn watch(&self, path: &Path) -> Option<WatchDescriptor> {
        let names = Flags::IN_CREATE | Flags::IN_MOVE | Flags::IN_DELETE;
        // Or writes to a file that was replaced would count against the new one.
        let skip_unlinked = Flags::from_bits_retain(libc::IN_EXCL_UNLINK);
        let writes = Flags::IN_MODIFY | Flags::IN_CLOSE_WRITE;
        self.inotify.add_watch(path, names | writes | skip_unlinked).ok()
    }

    fn read_events(&mut self) {
        for event in std::iter::from_fn(|| self.inotify.read_events().ok()).flatten() {
            let (key, is) = ((event.wd, event.name), |flag| event.mask.contains(flag));
            let before = self.open.remove(&key);
            let now = if is(Flags::IN_MODIFY) {
                Some(Progress::Written)
            } else if is(Flags::IN_CREATE) {
                Some(Progress::Created)
            } else if is(Flags::IN_MOVED_TO) {
                self.moving.take().filter(|it| it.0 == event.cookie).map(|it| it.1)
            } else {
                None
            };
            if is(Flags::IN_MOVED_FROM) {
                self.moving = before.map(|progress| (event.cookie, progress));
            } else if is(Flags::IN_Q_OVERFLOW) {
                // A lost close would block every reload from now on.
                self.open.clear();
            }
            self.open.extend(now.map(|progress| (key, progress)));
        }
    }
}
