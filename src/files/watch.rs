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
    let (open, first_sizes) = Default::default();
    Some(Mutex::new(Writers { inotify: inotify.ok()?, open, first_sizes, moving: None }))
});

struct Writers {
    inotify: Inotify,
    /// By a file's own watch, or by its folder's and its name.
    open: HashMap<(WatchDescriptor, Option<OsString>), Activity>,
    /// Each file's size when its watch began, until a writer closes it.
    first_sizes: HashMap<WatchDescriptor, Option<u64>>,
    /// The cookie of a rename that has begun, for a file that is open.
    moving: Option<(u32, Activity)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Activity {
    /// Readers too: the event of an open does not say which it is.
    openers: u32,
    progress: Option<Progress>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// A new link is reported in the same way, and is never closed.
    Created,
    /// Modified with no opener, as by `touch -c -m`, which no close follows. Some kernels also report
    /// a truncation before its open.
    Touched,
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
    let by_file = writers.watch(real);
    let size = || real.metadata().ok().map(|file| file.len());
    by_file.map(|watch| writers.first_sizes.entry(watch).or_insert_with(size));
    writers.read_events();
    // A writer from before the watch began is no known opener either.
    let first_size = by_file.and_then(|watch| writers.first_sizes.get(&watch).copied().flatten());
    let keys = by_folder.into_iter().chain(by_file.map(|watch| (watch, None)));
    keys.filter_map(|key| writers.open.get(&key)?.progress).any(|progress| match progress {
        Progress::Written => true,
        Progress::Touched if first_size.is_some_and(|first| Some(first) != size()) => true,
        Progress::Created | Progress::Touched => size() == Some(0),
    })
}

impl Writers {
    fn watch(&self, path: &Path) -> Option<WatchDescriptor> {
        let names = Flags::IN_CREATE | Flags::IN_MOVE | Flags::IN_DELETE;
        // Or writes to a file that was replaced would count against the new one.
        let skip_unlinked = Flags::from_bits_retain(libc::IN_EXCL_UNLINK);
        let writes = Flags::IN_OPEN | Flags::IN_MODIFY | Flags::IN_CLOSE;
        self.inotify.add_watch(path, names | writes | skip_unlinked).ok()
    }

    fn read_events(&mut self) {
        for event in std::iter::from_fn(|| self.inotify.read_events().ok()).flatten() {
            let (key, is) = ((event.wd, event.name), |flag| event.mask.contains(flag));
            let mut now = self.open.remove(&key).unwrap_or_default();
            if is(Flags::IN_OPEN) {
                now.openers = now.openers.saturating_add(1);
            } else if is(Flags::IN_CLOSE_NOWRITE) {
                now.openers = now.openers.saturating_sub(1);
            } else if is(Flags::IN_CLOSE_WRITE) {
                now = Activity { openers: now.openers.saturating_sub(1), progress: None };
                self.first_sizes.entry(key.0).and_modify(|size| *size = None);
            } else if is(Flags::IN_MODIFY) {
                let is_touch =
                    now.openers == 0 && now.progress.is_none_or(|it| it == Progress::Touched);
                now.progress = Some(if is_touch { Progress::Touched } else { Progress::Written });
            } else if is(Flags::IN_CREATE) {
                now = Activity { openers: 0, progress: Some(Progress::Created) };
            } else if is(Flags::IN_MOVED_TO) {
                let moved = self.moving.take().filter(|it| it.0 == event.cookie);
                now = moved.map(|it| it.1).unwrap_or_default();
            } else if is(Flags::IN_MOVED_FROM) {
                self.moving = Some((event.cookie, std::mem::take(&mut now)));
            } else if is(Flags::IN_Q_OVERFLOW) {
                // A lost close would block every reload from now on.
                self.open.clear();
                self.first_sizes.clear();
            } else {
                // The file was deleted, or its watch has ended.
                now = Activity::default();
                if key.1.is_none() {
                    self.first_sizes.remove(&key.0);
                }
            }
            if now != Activity::default() {
                self.open.insert(key, now);
            }
        }
    }
}
