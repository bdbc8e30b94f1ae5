//! The messages of a SOCKS5 client.

#![no_main]

use std::fmt::Debug;

use postern::framing::socks::{Parsed, Unparsed, greeting, login, request};

const MAX_MESSAGE: usize = 513;

fn check<T: Debug + PartialEq>(parse: fn(&[u8]) -> Parsed<T>, bytes: &[u8]) {
    match parse(bytes) {
        Ok((message, length)) => {
            assert!(length <= MAX_MESSAGE);
            assert_eq!(parse(&bytes[..length]), Ok((message, length)), "what follows is not read");
            (0..length).for_each(|cut| assert_eq!(parse(&bytes[..cut]), Err(Unparsed::Incomplete)));
        }
        Err(Unparsed::Incomplete) => assert!(bytes.len() < MAX_MESSAGE),
        Err(Unparsed::Invalid(..)) => {}
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(greeting, bytes);
    check(login, bytes);
    check(request, bytes);
    if let Ok((target, _)) = request(bytes) {
        assert_eq!(target.to_string().parse(), Ok(target), "CONNECT could name the same target");
    }
});
