//! Tests of the real binary, each in network namespaces of its own with no route out.

#![allow(clippy::unwrap_used)]

pub mod support;

mod admin;
mod approvals;
mod fleet;
mod metering;
mod policy;
mod postgres;
mod proxy;
mod sandbox;
mod secrets;
mod trust;
