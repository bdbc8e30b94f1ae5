//! WebSocket frames, as they are scrubbed and metered. The first byte says how they are split.

#![no_main]

use bytes::Bytes;
use postern::credential::ScrubFrames;
use postern::framing::websocket::{Chunk, Frames};
use postern_fuzz::{SECRET, chunks, contains, scrub};

fn scrubbed(chunks: &[Bytes]) -> Option<Vec<u8>> {
    let mut frames = ScrubFrames::new(scrub());
    let passed: Option<Vec<Bytes>> =
        chunks.iter().map(|chunk| frames.push(chunk.clone()).ok()).collect();
    Some(passed?.concat())
}

/// Up to the first frame that cannot be read. The last is the message that has not ended.
fn messages(chunks: &[Bytes]) -> Vec<Vec<u8>> {
    let (mut frames, mut messages, mut open) = (Frames::from_client(), Vec::new(), Vec::new());
    'chunks: for chunk in chunks {
        frames.feed(chunk.clone());
        while let Some(next) = frames.next_chunk().transpose() {
            match next {
                Err(_) => break 'chunks,
                Ok(Chunk::Control { payload, .. }) => messages.push(payload.to_vec()),
                Ok(Chunk::Data { payload, is_last, .. }) => {
                    open.extend(payload);
                    messages.extend(is_last.then(|| std::mem::take(&mut open)));
                }
            }
        }
    }
    messages.push(open);
    messages
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [seed, stream @ ..] = data else { return };
    let (whole, split) = ([Bytes::copy_from_slice(stream)], chunks(*seed, stream));
    assert_eq!(messages(&whole), messages(&split));
    for passed in [scrubbed(&whole), scrubbed(&split)].into_iter().flatten() {
        // An invalid frame stands for the first that cannot be read.
        let relayed = passed.strip_suffix(&[0x83, 0]).unwrap_or(&passed);
        assert!(relayed.len() <= stream.len());
        assert!(relayed.iter().zip(stream).all(|(new, old)| new == old || *new == b'*'));
        assert!(messages(&[passed.into()]).iter().all(|message| !contains(message, SECRET)));
    }
});
