//! A service's `credential`: the places in a request's head, and the fields of its operations.

use std::sync::Arc;

use crate::config::keys;
use crate::config::value::{Table, Value};
use crate::domain::Place;
use crate::policy::{CredentialField, Operation};

/// Gives each field to the operations that it names, which nothing else may hold yet.
pub fn read(service: &Table<'_>, operations: &mut [Arc<Operation>]) -> Vec<Place> {
    let entries = service.list("credential", Some);
    if entries.is_empty() {
        let name = http::header::AUTHORIZATION;
        return vec![Place::Header { name, prefix: "Bearer ".into(), suffix: String::new() }];
    }
    let (fields, places): (Vec<_>, Vec<_>) = entries.into_iter().partition(|it| it.is_table());
    for entry in fields {
        let table = entry.table(keys::CREDENTIAL_FIELD);
        let field = table.need("field").and_then(Value::parsed::<CredentialField>);
        let names = table.need("operations");
        if let Some(empty) = names.filter(|it| it.items().is_empty()) {
            empty.error::<()>("name the operations whose bodies have the field");
        }
        for name in names.into_iter().flat_map(Value::items) {
            give(name, field.clone(), operations);
        }
    }
    places.into_iter().filter_map(Value::parsed).collect()
}

fn give(
    at: Value<'_>,
    field: Option<CredentialField>,
    operations: &mut [Arc<Operation>],
) -> Option<()> {
    let name = at.text()?;
    let Some(place) = operations.iter().position(|it| &*it.name == name) else {
        return at.unknown("operation", name, operations.iter().map(|it| &*it.name));
    };
    Arc::get_mut(&mut operations[place])?.credential_fields.extend(field);
    Some(())
}
