//! The types of events and their JSON Schema, both taken from the variants of `Change`.

use std::sync::LazyLock;

use utoipa::openapi::{Object, OneOfBuilder, RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::{Actor, Change, Event, Segment, Time};

/// The fields that every event has.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Common {
    /// Counts from 1 with no gaps, in one order for the whole fleet.
    id: u64,
    time: Time,
    actor: Actor,
    #[schema(required)]
    session: Option<Segment>,
    #[schema(required)]
    pool: Option<Segment>,
}

fn object(schema: RefOr<Schema>) -> Object {
    match schema {
        RefOr::T(Schema::Object(object)) => object,
        _ => unreachable!("a struct, a variant with data and its tag are each an object"),
    }
}

/// Each type's name, with the schema of its `type` and `data`.
fn variants() -> impl Iterator<Item = (String, Object)> {
    let RefOr::T(Schema::OneOf(all)) = Change::schema() else { unreachable!("it is an enum") };
    all.items.into_iter().map(object).map(|variant| {
        let tag = object(variant.properties["type"].clone()).enum_values.unwrap_or_default();
        (tag.iter().filter_map(|name| name.as_str()).collect(), variant)
    })
}

/// `pool.created` gives `PoolCreatedEvent`.
fn title(name: &str) -> String {
    let words = name.split(['.', '_']).map(|word| word[..1].to_uppercase() + &word[1..]);
    words.chain(["Event".into()]).collect()
}

impl Event {
    pub fn types() -> impl Iterator<Item = &'static str> {
        static TYPES: LazyLock<Vec<String>> = LazyLock::new(|| variants().map(|it| it.0).collect());
        TYPES.iter().map(String::as_str)
    }
}

/// One whole object for each type. Generators of clients cannot follow an `allOf` round a `oneOf`.
impl PartialSchema for Event {
    fn schema() -> RefOr<Schema> {
        let common = object(Common::schema());
        let whole = variants().map(|(name, mut variant)| {
            variant.title = Some(title(&name));
            variant.properties.extend(common.properties.clone());
            variant.required.extend(common.required.clone());
            variant
        });
        whole.fold(OneOfBuilder::new(), OneOfBuilder::item).into()
    }
}

impl ToSchema for Event {
    fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
        Common::schemas(schemas);
        Change::schemas(schemas);
    }
}
