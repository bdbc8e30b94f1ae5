//! The head of a `git push`, and the report that refuses one. See gitprotocol-pack(5).

use super::git::is_ref_name;
use super::{Details, Reply};
use crate::domain::{Code, RefUpdate, Refusal};
use crate::policy::question::digest;

/// The commands come before the pack, which is never read.
pub const BODY_LIMIT: usize = 4 << 20;
const MAX_COMMANDS: usize = 10_000;
pub const REPORT_TYPE: &str = "application/x-git-receive-pack-result";
/// With these, GitLab merges the branch into another.
const MERGING_OPTIONS: [&str; 2] = ["auto_merge", "merge_when_pipeline_succeeds"];
/// With this, Gerrit merges the change at once.
const SUBMIT: &str = "submit";
const FLUSH: &[u8] = b"0000";
/// Fits the smaller of the two side-band packet sizes.
const MAX_BAND: usize = 995;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Capabilities {
    report_status: bool,
    side_band: bool,
}

/// All that a push says before its pack.
pub struct Push {
    pub updates: Vec<RefUpdate>,
    /// Of those and of its options.
    pub digest: String,
}

struct Head<'a> {
    /// The old id, the new id and the ref.
    commands: Vec<[&'a str; 3]>,
    options: Vec<&'a [u8]>,
    capabilities: Capabilities,
}

impl Push {
    pub const BODY_LIMIT: usize = BODY_LIMIT;

    /// `None` asks for more of the body. An option that moves a ref which no command names is refused.
    pub fn read(body: &[u8], complete: bool) -> Result<Option<Self>, Refusal> {
        let Some(Head { commands, options, .. }) = read_head(body, complete, true)? else {
            return Ok(None);
        };
        commands.iter().try_for_each(|[.., name]| check_options_in_ref(name))?;
        // No part of a command is empty, so the options cannot pass for one.
        let words = commands.iter().flatten().map(|word| word.as_bytes());
        let digest = digest(words.chain([&[][..]]).chain(options));
        let update = |[old, new, name]: [&str; 3]| RefUpdate {
            name: name.into(),
            old: Some(old.into()),
            new: Some(new.into()),
        };
        Ok(Some(Self { updates: commands.into_iter().map(update).collect(), digest }))
    }
}

/// With `limits_refs`, an option that would move a ref that no command names is refused.
pub fn read(body: &[u8], complete: bool, limits_refs: bool) -> Result<Option<Details>, Refusal> {
    Ok(read_head(body, complete, limits_refs)?.map(|head| Details {
        refs: Some(head.commands.iter().map(|[.., name]| (*name).to_owned()).collect()),
        reply: Reply::Push(head.capabilities),
        ..Details::default()
    }))
}

fn read_head(
    mut body: &[u8],
    complete: bool,
    checks_options: bool,
) -> Result<Option<Head<'_>>, Refusal> {
    let more = || if complete { Err(malformed()) } else { Ok(None) };
    let Some(lines) = take_lines(&mut body)? else { return more() };
    let (mut commands, mut capabilities, mut has_options) =
        (Vec::new(), Capabilities::default(), false);
    for line in lines {
        let line = str::from_utf8(line).map_err(|_| malformed())?;
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, asked) = line.split_once('\0').unwrap_or((line, ""));
        has_options |= asked.contains("push-options");
        for capability in asked.split(' ') {
            capabilities.report_status |= capability.starts_with("report-status");
            capabilities.side_band |= capability.starts_with("side-band");
        }
        match command.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            [old, new, name] if is_id(old) && is_id(new) && is_ref_name(name) => {
                commands.push([old, new, name])
            }
            // Where a certificate's commands end is for the server's signature parser to say.
            ["push-cert"] => {
                return Err(Refusal::bad_request("Postern cannot inspect a signed push")
                    .fix("push without --signed"));
            }
            _ => return Err(malformed()),
        }
    }
    let options = if has_options && checks_options { take_lines(&mut body)? } else { Some(vec![]) };
    let Some(options) = options else { return more() };
    options.iter().try_for_each(|option| check_option(option))?;
    Ok(Some(Head { commands, options, capabilities }))
}

/// Gerrit also takes options from the end of a ref, as in `refs/for/main%topic=x,submit`.
pub fn check_options_in_ref(name: &str) -> Result<(), Refusal> {
    let options = name.split_once('%').filter(|_| !name.starts_with("refs/heads/"));
    let mut options = options.into_iter().flat_map(|(_, options)| options.split([',', '%']));
    options.try_for_each(|option| check_option(option.as_bytes()))
}

fn check_option(option: &[u8]) -> Result<(), Refusal> {
    let option = String::from_utf8_lossy(option).to_ascii_lowercase();
    let name = option.split('=').next().unwrap_or_default();
    let merging = MERGING_OPTIONS.into_iter().find(|it| name.contains(it));
    let is_submit = name.trim().trim_start_matches('-') == SUBMIT;
    let Some(merging) = merging.or(is_submit.then_some(SUBMIT)) else { return Ok(()) };
    let message = format!("the push option `{merging}` could move a ref outside `git.push`");
    Err(Refusal::new(Code::NotAllowed, message).fix("push without that option"))
}

/// The packets up to the next flush, once that has come.
fn take_lines<'a>(body: &mut &'a [u8]) -> Result<Option<Vec<&'a [u8]>>, Refusal> {
    let mut lines = Vec::new();
    while let Some(digits) = body.first_chunk::<4>() {
        let mut length = [0; 2];
        hex::decode_to_slice(digits, &mut length).map_err(|_| malformed())?;
        match usize::from(u16::from_be_bytes(length)) {
            0 => {
                *body = &body[FLUSH.len()..];
                return Ok(Some(lines));
            }
            1..=4 => return Err(malformed()),
            _ if lines.len() == MAX_COMMANDS => {
                return Err(Refusal::new(
                    Code::TooLarge,
                    format!("a push may move at most {MAX_COMMANDS} refs"),
                ));
            }
            length => {
                let Some((line, rest)) = body.split_at_checked(length) else { break };
                lines.push(&line[4..]);
                *body = rest;
            }
        }
    }
    Ok(None)
}

fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|b| b.is_ascii_hexdigit())
}

fn malformed() -> Refusal {
    Refusal::bad_request("the body does not start with the commands of a git push")
}

/// Rejects every ref, as a server's hook does. `None` if the client asked for no report.
pub fn report(capabilities: Capabilities, refs: &[String], text: &str) -> Option<Vec<u8>> {
    // Before a large push git sends an empty one, and shows no reason if that fails.
    if refs.is_empty() {
        return Some(Vec::new());
    }
    if !capabilities.report_status {
        return None;
    }
    let reason = if capabilities.side_band { "refused by Postern" } else { text };
    let mut status = packet(b"unpack ok\n");
    for name in refs {
        status.extend(packet(format!("ng {name} {reason}\n").as_bytes()));
    }
    status.extend(FLUSH);
    if !capabilities.side_band {
        return Some(status);
    }
    let band = |number: u8, data: &[u8]| -> Vec<u8> {
        data.chunks(MAX_BAND).flat_map(|chunk| packet(&[&[number], chunk].concat())).collect()
    };
    Some([&band(2, format!("{text}\n").as_bytes()), &band(1, &status), FLUSH].concat())
}

fn packet(data: &[u8]) -> Vec<u8> {
    [format!("{:04x}", data.len() + 4).as_bytes(), data].concat()
}
