//! Git's index file, as far as it takes to set the skip-worktree bit. See `gitformat-index(5)`.

use std::ops::Range;

use aws_lc_rs::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

const HEADER: usize = 12;
/// What `stat` said of the file, with which each entry starts.
const STAT: usize = 40;
const EXTENDED: u16 = 0x4000;
const STAGE: u16 = 0x3000;
const NAME_LENGTH: u16 = 0x0fff;
/// Among the extended flags.
const SKIP_WORKTREE: u16 = 0x4000;
/// Of all paths together. In version 4, an entry of 64 bytes can stand for a path of 4,095.
const MAX_PATH_BYTES: usize = 512 << 20;
const MAX_CHOSEN: usize = 10_000;

pub struct IndexedFile<'a> {
    pub path: &'a [u8],
    /// Its mode and its object id.
    pub version: [&'a [u8]; 2],
    /// Git has yet to find it in the worktree.
    pub is_unseen: bool,
}

pub struct GitIndex<'a> {
    bytes: &'a [u8],
    version: u8,
    hash: &'static Algorithm,
    /// Only those that were asked for, and that git does not skip yet.
    chosen: Vec<Entry>,
    entries_end: usize,
    extensions: Vec<&'a [u8]>,
}

struct Entry {
    path: Vec<u8>,
    place: Range<usize>,
    /// Where the path is stored, with its final NUL.
    stored_path: Range<usize>,
    flags: [u16; 2],
}

impl<'a> IndexedFile<'a> {
    fn of(path: &'a [u8], entry: &'a [u8], hash: &Algorithm) -> Self {
        let (before_mode, mode) = (&entry[..24], &entry[24..28]);
        let version = [mode, &entry[STAT..][..hash.output_len()]];
        Self { path, version, is_unseen: before_mode == [0; 24] }
    }
}

impl<'a> GitIndex<'a> {
    /// `None` if it is damaged or past a limit.
    pub fn parse(bytes: &'a [u8], choose: impl Fn(&IndexedFile<'_>) -> bool) -> Option<Self> {
        // The file does not name its hash. With the wrong one, no path has the length that it states.
        let hashes = [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256];
        hashes.into_iter().find_map(|hash| Self::parse_with(bytes, hash, &choose))
    }

    fn parse_with(
        bytes: &'a [u8],
        hash: &'static Algorithm,
        choose: impl Fn(&IndexedFile<'_>) -> bool,
    ) -> Option<Self> {
        let bytes = bytes.get(..bytes.len().checked_sub(hash.output_len())?)?;
        let short = |at: usize| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
        let [b'D', b'I', b'R', b'C', 0, 0, 0, version @ 2..=4, ..] = *bytes else { return None };
        let (mut at, mut path, mut chosen) = (HEADER, Vec::new(), Vec::new());
        let mut room = MAX_PATH_BYTES;
        for _ in 0..long(8)? {
            let start = at;
            at += STAT + hash.output_len();
            let is_extended = short(at)? & EXTENDED != 0;
            let flags = [short(at)?, if is_extended { short(at + 2)? } else { 0 }];
            at += if is_extended { 4 } else { 2 };
            let path_start = at;
            let dropped = if version == 4 { varint(bytes, &mut at)? } else { path.len() };
            path.truncate(path.len().checked_sub(dropped)?);
            let length = memchr::memchr(0, bytes.get(at..)?)?;
            path.extend(&bytes[at..at + length]);
            let stored_path = path_start..at + length + 1;
            at = start + padded(stored_path.end - start, version);
            if path.len() != usize::from(flags[0] & NAME_LENGTH) {
                return None;
            }
            room = room.checked_sub(path.len())?;
            let file = IndexedFile::of(&path, &bytes[start..], hash);
            if flags[0] & STAGE == 0 && flags[1] & SKIP_WORKTREE == 0 && choose(&file) {
                if chosen.len() == MAX_CHOSEN {
                    return None;
                }
                chosen.push(Entry { path: path.clone(), place: start..at, stored_path, flags });
            }
        }
        let (entries_end, mut extensions) = (at, Vec::new());
        while at != bytes.len() {
            let extension = bytes.get(at..at + 8 + long(at + 4)?)?;
            at += extension.len();
            extensions.push(extension);
        }
        Some(Self { bytes, version, hash, chosen, entries_end, extensions })
    }

    /// Most of the entries are then in another file.
    pub fn is_split(&self) -> bool {
        self.extensions.iter().any(|it| it.starts_with(b"link"))
    }

    pub fn chosen(&self) -> impl Iterator<Item = IndexedFile<'_>> {
        self.chosen
            .iter()
            .map(|it| IndexedFile::of(&it.path, &self.bytes[it.place.start..], self.hash))
    }

    /// The file as `git update-index --skip-worktree` would leave it.
    pub fn with_chosen_skipped(&self) -> Vec<u8> {
        let (mut new, mut from) = (Vec::with_capacity(self.bytes.len()), 0);
        for Entry { place, stored_path, flags, .. } in &self.chosen {
            new.extend(&self.bytes[from..place.start]);
            let start = new.len();
            new.extend(&self.bytes[place.start..][..STAT + self.hash.output_len()]);
            new.extend((flags[0] | EXTENDED).to_be_bytes());
            new.extend((flags[1] | SKIP_WORKTREE).to_be_bytes());
            new.extend(&self.bytes[stored_path.clone()]);
            new.resize(start + padded(new.len() - start, self.version), 0);
            from = place.end;
        }
        new.extend(&self.bytes[from..self.entries_end]);
        new[7] = self.version.max(3);
        // These two are optional, and hold offsets that have moved.
        let has_offsets = |it: &[u8]| it.starts_with(b"EOIE") || it.starts_with(b"IEOT");
        self.extensions.iter().filter(|it| !has_offsets(it)).for_each(|it| new.extend(*it));
        new.extend(digest(self.hash, &new).as_ref());
        new
    }
}

fn padded(length: usize, version: u8) -> usize {
    if version == 4 { length } else { length.next_multiple_of(8) }
}

/// As in git's `varint.c`.
fn varint(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value += usize::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    #[test]
    fn git_reads_the_bit_in_each_format_and_damage_is_no_panic() {
        for (hash, version) in [("sha1", 2), ("sha1", 4), ("sha256", 2), ("sha256", 4)] {
            let folder = tempfile::tempdir().unwrap();
            let sh = |script: &str| {
                let mut sh = Command::new("sh");
                sh.args(["-ec", script]).env("GIT_CONFIG_GLOBAL", "/dev/null");
                let output = sh.current_dir(&folder).output().unwrap();
                assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
                String::from_utf8(output.stdout).unwrap()
            };
            sh(&format!(
                "git init -qb main --object-format={hash}; git config index.threads 2
                 git config index.version {version}; mkdir d; touch a d/$(printf %0200d 1)
                 for name in 1 22 333 4444 55555 666666 7777777 88888888; do touch d/$name; done
                 git add -A; git -c user.name=a -c user.email=a@b.test commit -qm first"
            ));
            let path = folder.path().join(".git/index");
            let bytes = fs::read(&path).unwrap();
            let choose = |it: &IndexedFile<'_>| !it.is_unseen && it.path.starts_with(b"d/");
            fs::write(&path, GitIndex::parse(&bytes, choose).unwrap().with_chosen_skipped())
                .unwrap();
            let state = "rm -r d; git fsck; git status -s; git ls-files -t | cut -c1 | xargs";
            assert_eq!(sh(state), "H S S S S S S S S S\n", "{hash} {version}");
            let again = fs::read(&path).unwrap();
            assert_eq!(GitIndex::parse(&again, choose).unwrap().chosen().count(), 0);

            for at in 0..bytes.len() {
                let mut damaged = bytes.clone();
                damaged[at] ^= 0xff;
                for bytes in [&damaged, &bytes[..at]] {
                    GitIndex::parse(bytes, choose).map(|it| it.with_chosen_skipped());
                }
            }
        }
    }
}
