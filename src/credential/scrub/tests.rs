use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::domain::Secret;

const KEY: &str = "sk-live/Ab3+xY9=%41\\q";
const LONG_KEY: &str = "sk-ant-api03-Zq7wK2mVd9XbR4tLc8NfJ3hYp6GsA1uE5oTiB0xD_4kPz8QeW1rYu7IaS3dFg9HjK5lZx2CvB6nM0-qT8wEr4tYu2iOAA";

fn stream(secrets: &[&str]) -> ScrubStream {
    let mut stream = ScrubStream::default();
    for secret in secrets {
        stream.add(Arc::new(Scrubber::new(&[Secret::new(*secret)])));
    }
    stream
}

fn in_pieces(mut stream: ScrubStream, text: &[u8], sizes: &[usize]) -> Vec<u8> {
    let (mut rest, mut out) = (Bytes::copy_from_slice(text), Vec::new());
    for size in sizes {
        out.extend(stream.push(rest.split_to(rest.len().min(*size)), false));
    }
    out.extend(stream.push(rest, true));
    out
}

#[test]
fn every_spelling_is_masked_at_every_cut() {
    let json = serde_json::to_string(KEY).unwrap();
    let json = json.trim_matches('"');
    let each = |lead: &str| KEY.bytes().map(|b| format!("{lead}{b:02x}")).collect::<String>();
    let form: String = form_urlencoded::byte_serialize(KEY.as_bytes()).collect();
    let twice: String = form_urlencoded::byte_serialize(form.as_bytes()).collect();
    let slashes = json.replace('/', "\\/");
    for spelling in [KEY, json, &slashes, &form, &twice, &each("%"), &each("\\u00")] {
        let text = format!("before {spelling} after");
        let expected = format!("before {} after", "*".repeat(spelling.len()));
        for cut in 0..text.len() {
            let out = in_pieces(stream(&[KEY]), text.as_bytes(), &[cut]);
            assert_eq!(String::from_utf8(out).unwrap(), expected, "{spelling} cut at {cut}");
        }
    }
}

#[test]
fn basic_credentials_are_masked_whatever_the_user_name() {
    for pair in ["{}:", ":{}", "a:{}", "ab:{}", "x-access-token:{}"] {
        let text = STANDARD.encode(pair.replace("{}", KEY));
        let masked = stream(&[KEY]).masked(text.as_bytes()).unwrap();
        let stars = masked.iter().filter(|byte| **byte == MASK).count();
        assert!(stars >= KEY.len() * 4 / 3 - 1, "{pair}");
        assert_eq!(masked.len(), text.len());
    }
}

#[test]
fn only_a_tail_that_begins_like_a_secret_is_held() {
    let mut stream = stream(&[KEY]);
    assert_eq!(stream.push(Bytes::from("data: asks\n\n"), false), "data: asks\n\n");
    assert_eq!(stream.push(Bytes::from("a sk-li"), false), "a ");
    assert_eq!(stream.push(Bytes::from("ft off"), false), "sk-lift off");
}

#[test]
fn what_is_held_does_not_tell_a_right_guess_from_a_wrong_one() {
    let passed = |guess: &str| stream(&[KEY]).push(format!("x {guess}").into(), false);
    for known in 4..KEY.len() - 1 {
        for wrong in ["0", "Z", "-"] {
            assert_eq!(passed(&KEY[..=known]), passed(&[&KEY[..known], wrong].concat()));
        }
    }
}

fn scrubbed(secret: &str, text: &str, size: usize) -> String {
    let sizes = vec![size; text.len() / size];
    String::from_utf8(in_pieces(stream(&[secret]), text.as_bytes(), &sizes)).unwrap()
}

fn stars(text: &str) -> String {
    "*".repeat(text.len())
}

/// The most characters in a row that are not masked.
fn longest_run(text: &str) -> usize {
    text.replace(['\r', '\n', ' '], "").split('*').map(str::len).max().unwrap_or(0)
}

#[test]
fn a_part_of_a_secret_is_masked_and_nothing_round_it() {
    let escaped: String = LONG_KEY[30..70].bytes().map(|byte| format!("%{byte:02X}")).collect();
    for part in [&LONG_KEY[..100], &LONG_KEY[13..], &LONG_KEY[40..70], &LONG_KEY[70..], &escaped] {
        for (before, after) in [("bad key: '", "...'"), ("Error\nkey=", "\nTry"), ("a\\n", "\\nb")]
        {
            let text = format!("{before}{part}{after}");
            let expected = format!("{before}{}{after}", stars(part));
            assert_eq!(scrubbed(LONG_KEY, &text, usize::MAX), expected);
        }
    }
}

#[test]
fn no_long_run_arrives_wherever_a_quote_starts_ends_or_is_split() {
    for start in 0..LONG_KEY.len() {
        for end in (start..=LONG_KEY.len()).step_by(3) {
            for size in [1, 7, usize::MAX] {
                let out = scrubbed(LONG_KEY, &format!("* {} *", &LONG_KEY[start..end]), size);
                let prefix = 13usize.saturating_sub(start);
                assert!(longest_run(&out) <= prefix + 24, "{start}..{end} by {size}: {out}");
            }
        }
    }
}

/// A sandbox can move the place where a host cuts a quote, by padding its header.
#[test]
fn no_cut_shows_more_than_the_first_block() {
    for end in 25..=LONG_KEY.len() {
        for size in [1, 5, usize::MAX] {
            assert_eq!(scrubbed(LONG_KEY, &LONG_KEY[..end], size), stars(&LONG_KEY[..end]));
        }
    }
}

#[test]
fn base64_is_masked_across_its_line_breaks() {
    let breaks = ["\n", "\r\n", "\\n", "\\r\\n", "%0A", "\n    "];
    for (secret, user) in [(LONG_KEY, ""), (LONG_KEY, "a:"), (LONG_KEY, "abc:"), (KEY, "")] {
        for (engine, width) in [(STANDARD, 76), (STANDARD, 60), (URL_SAFE, 64), (STANDARD, 8)] {
            let encoded = engine.encode(format!("{user}{secret}"));
            let lines = encoded.as_bytes().chunks(width).map(|line| str::from_utf8(line).unwrap());
            for line_break in breaks {
                let text = Vec::from_iter(lines.clone()).join(line_break);
                let out = scrubbed(secret, &text, usize::MAX);
                assert_eq!(out.matches(line_break).count(), text.matches(line_break).count());
                assert!(longest_run(&out.replace(line_break, "")) <= 6, "{out}");
                let out = scrubbed(LONG_KEY, &text, 3).replace(line_break, "");
                assert!(secret == KEY || longest_run(&out) <= 40, "{out}");
            }
        }
    }
    let cut = STANDARD.encode(&LONG_KEY[20..80]);
    assert_eq!(scrubbed(LONG_KEY, &cut, usize::MAX), stars(&cut));
}

#[test]
fn only_the_guess_of_a_whole_block_changes_what_arrives() {
    let encoders: [fn(&str) -> String; 2] = [|it| it.into(), |it| STANDARD.encode(it)];
    let shape = |text: String| {
        let mut stream = stream(&[LONG_KEY]);
        let passed = stream.push(text.into(), false);
        let all = [&passed[..], &stream.push(Bytes::new(), true)].concat();
        (passed.len(), Vec::from_iter(all.iter().map(|byte| *byte == MASK)))
    };
    let blocks = blocks::divide(LONG_KEY.as_bytes());
    assert!(blocks[0].start == 13 && blocks.windows(2).all(|pair| pair[0].end <= pair[1].start));
    let tells = |guess: Range<usize>, wrong_at: usize, encode: fn(&str) -> String| {
        let mut wrong = LONG_KEY.to_owned();
        wrong.replace_range(wrong_at..=wrong_at, "V");
        let quoted = |key: &str| shape(encode(&format!("{}  ", &key[guess.clone()])));
        quoted(LONG_KEY) != quoted(&wrong)
    };
    for encode in encoders {
        // From the prefix on, one character at a time.
        for last in 13..LONG_KEY.len() {
            assert_eq!(tells(0..last + 1, last, encode), last + 1 == blocks[0].end, "{last}");
        }
        // Backwards and forwards from a block that is known.
        let known = blocks[3].clone();
        assert!((4..known.start).all(|first| !tells(first..known.end, first, encode)));
        assert!((known.end..LONG_KEY.len()).all(|last| !tells(
            known.start..last + 1,
            last,
            encode
        )));
    }
    for block in &blocks[1..] {
        assert_eq!(shape(LONG_KEY[block.start..][..6].into()).0, 6, "no block's start is held");
    }
}

#[test]
fn the_start_that_a_held_tail_confirms_is_no_part_of_a_block() {
    for key in [&LONG_KEY[13..], "9f86d081884c7d659a2feaa0c55ad015"] {
        assert_eq!(blocks::divide(key.as_bytes())[0].start, blocks::STEM);
        assert_eq!(scrubbed(key, &key[..15], usize::MAX), key[..15]);
        assert_eq!(scrubbed(key, &key[..20], 1), stars(&key[..20]));
    }
}

#[test]
fn a_repeated_guess_soon_takes_the_same_path_right_or_wrong() {
    let block = b"9f86d081884c7d65";
    let index = index::Index::new([&block[..]].into_iter());
    // How often a text leaves the fast path, and where the block is found.
    let search = |text: &[u8]| {
        let (mut checks, mut found) = (0, Vec::new());
        index.candidates(text, &mut |_, start| {
            checks += 1;
            let is_there = text[start..].starts_with(block);
            found.extend(is_there.then_some(start));
            is_there
        });
        (checks, found)
    };
    let guess = |part: &[u8]| [b"       ", part, b" "].concat();
    assert_eq!(search(&block.repeat(5000)).1.len(), 5000);
    assert_eq!(search(&guess(&block[..6])).0, 1, "whole blocks do not end the sampling");
    let checks: usize = (0..5000).map(|_| search(&guess(&block[..6])).0).sum();
    assert!(checks <= 256, "{checks}");
    for part in (6..12).flat_map(|length| block.windows(length)) {
        assert_eq!(search(&guess(part)).0, 0);
    }
    for start in 0..20 {
        assert_eq!(search(&[&vec![b' '; start][..], block].concat()).1, [start]);
    }
}

#[test]
fn an_aws_session_token_is_masked_in_part_and_another_of_its_account_is_not() {
    let random = |seed: u8| {
        let digest = |n| aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &[seed, n]);
        STANDARD.encode(Vec::from_iter((0..12).flat_map(|n| digest(n).as_ref().to_vec())))
    };
    let header =
        format!("IQoJb3JpZ2luX2VjEJr//////////wEaCXVzLWVhc3QtMSJHMEUCI{}", &random(0)[..170]);
    let [own, other] = [1, 2].map(|seed| format!("{header}{}", random(seed)));
    for part in [&own[..own.len() - 1], &own[1..], &own[400..450]] {
        assert_eq!(scrubbed(&own, part, usize::MAX), stars(part));
    }
    let other: String = form_urlencoded::byte_serialize(other.as_bytes()).collect();
    let url = format!("https://a.test/b?X-Amz-Security-Token={other}&X-Amz-Signature=0");
    assert_eq!(scrubbed(&own, &url, 9), url);
}

#[test]
fn what_is_public_in_a_secret_is_not_masked() {
    let claims = "eyJhbGciOiJSUzI1NiIsInR5cCI6IkpXVCJ9.eyJpc3MiOiJodHRwczovL2xvZ2luLmV4YW1wbGUifQ.";
    let random = &LONG_KEY[13..50];
    for public in [
        "sk-ant-api03-",
        "sk-svcacct-",
        "github_pat_",
        "xoxb-123456789012-1234567890123-",
        "ghs_123456_eyJhbGciOiJFUzI1NiJ9.eyJhdWQiOiJhdXRobmQifQ.",
        claims,
        "AAAAAAAAAAAAAAAAAAAAA",
        "ABSKQmVkcm9ja0FQSUtleS",
        "jane.doe@corp.example:",
        "SG.ngeVfQFYQlKU0ufo8x5d1A.",
        "sk_live_51Hq8ZrK2xWvB7nTd",
        "acme-production-service-key-2026-",
        "MyCompanyProduction",
    ] {
        let secret = format!("{public}{random}");
        let other = format!("{public}H4sIb7Rr2kQ9xVv0LmN3pZ8yT1cW6dJ5 {}", STANDARD.encode(public));
        assert_eq!(scrubbed(&secret, &other, usize::MAX), other);
        assert_eq!(scrubbed(&secret, random, usize::MAX), stars(random), "{public}");
        assert_eq!(scrubbed(&secret, &secret, 3), stars(&secret));
    }
    let token = format!("IQoJb3JpZ2luX2VjEJr//////////wEaCXVzLWVhc3QtMSJHMEUCI{random}");
    assert_eq!(scrubbed(&token, &token[..60], 9), token[..60]);
    assert_eq!(scrubbed(&token, &token, 9), stars(&token));
}

#[test]
fn keys_in_small_alphabets_are_masked_in_part_too() {
    for key in [
        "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",
        "pat-na1-3f2b8c1e-7a4d-4e9b-b6c2-5d1f0a9e8c7b",
        "k7qm2xw9zr4tb8nc3vj6hd5fy1gs0pla",
        "83749201756483920174659302817465930281",
    ] {
        let cut = &key[..key.len() - 2];
        assert_eq!(scrubbed(key, cut, usize::MAX), stars(cut));
    }
}

#[test]
fn a_secret_is_found_at_every_offset_in_binary() {
    let block = &LONG_KEY.as_bytes()[13..25];
    for (before, after) in (0..70).flat_map(|before| [(before, 0), (before, 40)]) {
        let text = [&vec![0xfe; before][..], block, &vec![0xfe; after]].concat();
        assert_eq!(stream(&[LONG_KEY]).masked(&text).unwrap()[before..][..12], [MASK; 12]);
    }
    assert_eq!(
        scrubbed("clé secrète 7", "a cl%C3%A9+secr%C3%A8te+7.", 2),
        format!("a {}.", "*".repeat(23))
    );
}

#[test]
fn a_part_of_a_secret_is_found_in_a_header_name() {
    let name = format!("x-{}", LONG_KEY[13..50].to_ascii_lowercase());
    assert!(stream(&[LONG_KEY]).is_in_name(&name));
    assert!(!stream(&[LONG_KEY]).is_in_name("x-sk-ant-api03-request-id"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    // A small alphabet makes secrets overlap each other and themselves.
    #[test]
    fn no_cut_lets_a_whole_secret_through(
        secrets in prop::collection::vec("[ab%61]{2,7}", 1..3),
        text in "[ab%61 ]{0,80}",
        sizes in prop::collection::vec(0usize..9, 0..30),
    ) {
        let secrets: Vec<&str> = secrets.iter().map(String::as_str).collect();
        let whole = in_pieces(stream(&secrets), text.as_bytes(), &sizes);
        prop_assert_eq!(whole.len(), text.len());
        for secret in secrets {
            for at in (0..text.len()).filter(|at| text[*at..].starts_with(secret)) {
                prop_assert!(whole[at..at + secret.len()].iter().all(|byte| *byte == MASK));
            }
        }
    }

    #[test]
    fn text_without_a_block_is_unchanged(
        pieces in prop::collection::vec((0usize..95, 0usize..12, "(%2|%41|\\\\|\n)?[ ,\"]"), 0..40),
        size in 1usize..50,
    ) {
        let piece = |(start, length, end): &(usize, usize, String)| {
            format!("{}{end},", &LONG_KEY[*start..][..*length]).replace("%41", " %41")
        };
        let text: String = pieces.iter().map(piece).collect();
        prop_assert_eq!(scrubbed(LONG_KEY, &text, size), text);
    }
}
