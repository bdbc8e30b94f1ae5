//! Suites that take too long for every change. Each has a command in `scripts`.

#![allow(clippy::unwrap_used)]

#[path = "../e2e/support/mod.rs"]
pub mod support;

mod browser;
mod console;
mod console_sizing;
mod sizing;
mod soak;
