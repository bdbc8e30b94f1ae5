//! The policy's scopes with real git and gh, its tools, and the manual's examples.

mod addresses;
mod advice;
mod base_url;
pub mod forge;
pub mod git;
mod grants;
pub mod manual;
mod presets;
mod replay;
mod scale;
mod tools;
mod variables;
