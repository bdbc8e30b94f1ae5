//! A `command:` reference, and what its program prints.

#![no_main]

use std::time::SystemTime;

use postern::domain::SecretCommand;
use postern::vault::CommandOutput;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(command) = String::from_utf8_lossy(bytes).parse::<SecretCommand>() {
        assert!(!command.program.is_empty() && !command.program.starts_with("./"));
    }
    let now = SystemTime::UNIX_EPOCH;
    if let Ok(output) = CommandOutput::read(bytes, None, now) {
        assert!(!output.secret.expose().is_empty());
        assert!(output.expires.is_none_or(|at| at > now));
    }
});
