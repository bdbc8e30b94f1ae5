use super::*;
use crate::domain::PriceOverride;

fn prices(fetched: Option<Value>) -> Prices {
    let fetched = fetched.map(|table| Fetched::parse(&table.to_string(), Time::now()).unwrap());
    let settings =
        PriceSettings { source: None, estimates_unknown: true, overrides: BTreeMap::new() };
    Prices::new(&settings, fetched.map(Arc::new))
}

/// Where the price is from, and the dollars in and out.
fn price(prices: &Prices, provider: &str, model: &str, time: &str) -> String {
    let time = format!("{time}:00:00Z").parse().unwrap();
    let Some(card) = prices.card(Some(provider), &[model], None, time) else {
        return "none".into();
    };
    format!("{} {} {}", card.priced_as, card.rates(0)[Item::Input], card.rates(0)[Item::Output])
}

#[test]
fn every_built_in_model_is_read() {
    let lines = include_str!("../prices/built_in.json").lines();
    assert_eq!(Prices::built_in_models(), lines.filter(|it| it.contains(r#","match":"#)).count());
}

#[test]
fn a_price_is_that_of_the_day_and_the_hour() {
    let at = |provider, model, time| price(&prices(None), provider, model, time);
    assert_eq!(at("openai", "gpt-5.6-sol", "2026-11-30T23"), "gpt-5.6-sol 4.00 20.00");
    assert_eq!(at("openai", "GPT-5.6-sol-20261001", "2026-12-01T00"), "gpt-5.6-sol 5.00 30.00");
    assert_eq!(at("deepseek", "deepseek-chat", "2025-06-01T12"), "deepseek-chat 0.27 1.10");
    assert_eq!(at("deepseek", "deepseek-chat", "2025-06-01T17"), "deepseek-chat 0.135 0.55");
}

#[test]
fn an_unlisted_model_has_the_highest_prices_of_its_family() {
    let at = |provider, model| price(&prices(None), provider, model, "2027-01-01T00");
    assert_eq!(at("anthropic", "claude-haiku-9-20280101"), "claude-haiku-* 1.00 5.00");
    assert_eq!(at("openai", "gpt-9.1-astra-turbo"), "gpt-astra-* 10.00 50.00");
    assert_eq!(at("azure", "gpt-9-luna"), "gpt-luna-* 0.20 1.20");
    assert!(at("aws", "eu.anthropic.claude-haiku-9-v1:0").starts_with("claude-haiku-* 1."));
    assert_eq!(at("openai", "novel"), "* 150.00 600.00");
    assert_eq!(at("nobody", "claude-haiku-9"), "none");
    let card = prices(None).card(Some("anthropic"), &["claude-opus-9"], None, Time::now()).unwrap();
    assert_eq!(
        (card.context_window, card.max_output, card.family_output),
        (Some(1_000_000), None, Some(128_000))
    );
}

#[test]
fn a_fetched_table_cannot_make_a_model_cheap_or_small() {
    let model = |id: &str, pattern: Value, prices: Value| json!({"id": id, "match": pattern, "prices": prices, "context_window": 10});
    let unheard_of = json!([{"constraint": {"weekday": "sunday"}, "prices": {"input_mtok": 1}}]);
    let models = [
        model("free", json!({"equals": "claude-haiku-8"}), json!({})),
        model("later", json!({"equals": "claude-haiku-9"}), unheard_of),
        model(
            "wide",
            json!({"contains": "opus"}),
            json!({"input_mtok": 0.01, "output_mtok": 20_000}),
        ),
    ];
    let prices = prices(Some(json!([{"id": "anthropic", "models": models}])));
    let at = |model| price(&prices, "anthropic", model, "2027-01-01T00");
    assert_eq!(at("claude-opus-5-6"), "wide 4.00 20.00");
    assert_eq!([at("claude-haiku-8"), at("claude-haiku-9")], ["claude-haiku-* 1.00 5.00"; 2]);
    let card = prices.card(Some("anthropic"), &["claude-opus-5-6"], None, Time::now()).unwrap();
    assert_eq!(card.context_window, Some(1_000_000));
}

#[test]
fn a_fetched_table_gains_nothing_from_a_missing_limit_or_from_many_steps() {
    let id = "gemini-3.1-pro-preview";
    let card = |prices: Prices| prices.card(Some("google"), &[id], None, Time::now()).unwrap();
    let tiers = Vec::from_iter(
        (1..16).map(|n| json!({"start": n, "price": 0.5 + f64::from(15 - n) / 100.0})),
    );
    let rates = json!({"input_mtok": {"base": 2, "tiers": tiers}, "output_mtok": 12});
    let model = json!({"id": id, "match": {"equals": id}, "prices": rates, "context_window": 1});
    let fetched = card(prices(Some(json!([{"id": "google", "models": [model]}]))));
    let built_in = card(prices(None));
    assert_eq!((built_in.context_window, fetched.context_window), (None, None));
    assert_eq!(fetched.rates(100)[Item::Input].to_string(), "0.50");
    assert_eq!(fetched.rates(300_000)[Item::Input], built_in.rates(300_000)[Item::Input]);
}

#[test]
fn a_fetched_output_limit_has_a_floor_with_a_price_in_the_config_and_in_a_family() {
    let id = "gemini-3-pro-preview";
    let names = (0..99).map(|n| format!("{id}-{n}")).chain([id.to_owned()]);
    let limits = BTreeMap::from_iter(names.map(|name| (name, 1)));
    let model = json!({"id": "m", "match": {"equals": "m"}, "prices": {"input_mtok": 1}});
    let table = json!({"providers": [{"id": "google", "models": [model]}], "max_output": limits});
    let fetched = Arc::new(Fetched::parse(&table.to_string(), Time::now()).unwrap());
    let (input, output) = ("1".parse().unwrap(), "2".parse().unwrap());
    let (cache_read, cache_write, context_window, max_output) = Default::default();
    let price =
        PriceOverride { input, output, cache_read, cache_write, context_window, max_output };
    for overrides in [BTreeMap::new(), BTreeMap::from([(id.to_owned(), price)])] {
        let settings = PriceSettings { source: None, estimates_unknown: true, overrides };
        let limits = |fetched| {
            let card =
                Prices::new(&settings, fetched).card(Some("google"), &[id], None, Time::now());
            card.map(|card| (card.max_output, card.family_output))
        };
        assert_eq!(limits(Some(fetched.clone())), limits(None));
    }
}

#[test]
fn a_table_from_before_the_built_in_one_is_refused() {
    let table = include_str!("../prices/built_in.json");
    assert!(Fetched::parse(table, Time::now()).unwrap().implausible.is_empty());
    assert!(Fetched::parse(table, "2026-01-01T00:00:00Z".parse().unwrap()).is_err());
}
