//! Lowering an output limit. The first byte picks the API, and the second the money that is left.

#![no_main]

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use postern::domain::{PriceOverride, PriceSettings, Usd};
use postern::meter::{Basis, Counting, ModelCall, Prices, Prompt, Quote};
use postern_fuzz::{DIALECTS, post};

/// Input is free, so that the few bytes which a rewrite adds do not change the worst case.
static PRICES: LazyLock<Arc<Prices>> = LazyLock::new(|| {
    let (input, output) = (Usd::ZERO, "10".parse().unwrap());
    let (max_output, context_window) = (Some(50_000), Some(100_000));
    let price = PriceOverride {
        input,
        output,
        cache_read: None,
        cache_write: None,
        max_output,
        context_window,
    };
    let overrides = BTreeMap::from([("m".to_owned(), price)]);
    Arc::new(Prices::new(&PriceSettings { source: None, estimates_unknown: true, overrides }, None))
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, share, body @ ..] = data else { return };
    let dialect = DIALECTS[usize::from(choice & 7) % DIALECTS.len()];
    let head = post(match choice & 8 {
        0 => "/model/m/models/m:generateContent",
        _ => "/model/m/locations/eu/publishers/p/models/m:streamRawPredict",
    });
    let quote = |call: &ModelCall| {
        let (prices, time) = (PRICES.clone(), "2026-12-01T12:00:00Z".parse().unwrap());
        Quote::new(
            Basis {
                prices,
                provider: None,
                time,
                is_other_host: false,
                is_capped: true,
                quirks: Default::default(),
            },
            call,
        )
    };
    let Ok(call) = ModelCall::read(dialect, &head, Bytes::copy_from_slice(body)) else { return };
    if let Some(counting) =
        Prompt::read(&call, b"").and_then(|it| Counting::of(&call, &it, head.uri.path()))
    {
        assert!(counting.body.starts_with(b"{") && counting.body.ends_with(b"}"));
    }
    let mut first = quote(&call);
    if first.unknown().is_some()
        || call.model() != Some("m")
        || call.other_models().next().is_some()
    {
        return;
    }
    assert!(first.minimum() <= first.worst());
    let held = first.minimum() + (first.worst() - first.minimum()).times(u64::from(*share), 255);
    let tools = call.provider_tools().to_vec();
    let sent = first.fit(&call, held);

    assert!(sent.lowered_to.is_some() || sent.additions.stream_options || sent.body == body);
    let again = ModelCall::read(dialect, &head, sent.body).expect("what is sent can be read");
    assert_eq!((again.model(), again.provider_tools()), (Some("m"), &tools[..]));
    assert!(quote(&again).worst() <= held, "what is sent fits the hold");
});
