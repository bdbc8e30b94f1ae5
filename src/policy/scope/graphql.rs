//! The mutations that a GraphQL request could run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_parser::Parser;
use apollo_parser::cst::{
    CstNode, Definition, Document, Field, Name, ObjectField, Selection, SelectionSet, StringValue,
};
use http::request::Parts;
use serde_json::value::RawValue;

use super::{
    BodyCheck, Details, Facts, GitLimits, MAX_NAME, ScopeKind, Unmet, details, github, json, unread,
};
use crate::domain::{Code, Refusal};
use crate::policy::{Globs, JsonPointer, Service};

pub const BODY_LIMIT: usize = 64 << 20;
/// The limits on the document itself. Large values travel beside it, in `variables`.
const MAX_DOCUMENT: usize = 1 << 20;
const MAX_TOKENS: usize = 100_000;
const MAX_DEPTH: usize = 100;
/// An input field with which Linear's updates delete. It counts as a mutation of its own.
const TRASHED: &str = "trashed";
const TRASHING: [&str; 3] = ["issueUpdate", "issueBatchUpdate", "projectUpdate"];

pub fn check(
    allowed: &Globs,
    facts: &Facts,
    service: &Arc<Service>,
    git: Option<&GitLimits>,
) -> Result<(), Unmet> {
    if facts.websocket {
        let message = "Postern cannot tell which GraphQL mutations a WebSocket would run";
        return Err(Unmet::not_allowed(message, "send each query in a POST"));
    }
    let mutations =
        details(facts, ScopeKind::Graphql { service: service.clone(), is_optional: false })?
            .mutations
            .as_ref()
            .ok_or_else(|| unread("mutations"))?;
    let Some(mutation) = allowed.first_missing(mutations) else { return Ok(()) };
    let message = format!("the GraphQL mutation `{mutation}` is not allowed");
    Err(Unmet::not_allowed(message, advice(mutations, service, git)))
}

/// Names the narrowest operation that runs all of `mutations`.
fn advice(mutations: &[String], service: &Service, git: Option<&GitLimits>) -> String {
    let able = service.operations.iter().filter_map(|operation| {
        let own = operation.mutations.as_ref()?;
        let is_open = own.0.iter().any(|name| name.contains('*'));
        own.first_missing(mutations).is_none().then_some((is_open, operation))
    });
    let Some((is_open, operation)) = able.min_by_key(|(is_open, it)| (*is_open, !it.everyday))
    else {
        return format!("list it under `mutations` in [service.{}.operations]", service.name);
    };
    let leaves_repos = git.is_some_and(|git| git.can_leave_repos(service, operation));
    let name = operation.graphql_form_of().filter(|_| !leaves_repos).unwrap_or(&operation.name);
    let name = format!("\"{}.{name}\"", service.name);
    if operation.moves.is_some() && git.is_some_and(GitLimits::limits_refs) {
        format!("grant {name} in a profile without `git.push`")
    } else if leaves_repos {
        format!("add {name} to `services`, which then reaches repositories outside `git.repos`")
    } else if is_open {
        let operations = format!("[service.{}.operations]", service.name);
        format!("list it under `mutations` in {operations}, or add {name} to `services`")
    } else {
        format!("add {name} to `services`")
    }
}

pub fn read(service: &Service, head: &Parts, body: &[u8]) -> Result<Details, Refusal> {
    json::check_only_source(head, body, &["query", "variables"])?;
    let (mut mutations, mut starts_agent) = (BTreeSet::new(), false);
    let mut remaining = MAX_DOCUMENT;
    for request in json::batch(json::parse(body)?) {
        let [query, variables] = json::fields(request, ["query", "variables"])?;
        let query = query.and_then(|query| serde_json::from_str::<String>(query.get()).ok());
        let query = query
            .ok_or_else(|| Refusal::bad_request("a GraphQL request needs its `query`, in full"))?;
        remaining = remaining
            .checked_sub(query.len().max(MAX_DOCUMENT / json::MAX_BATCH))
            .ok_or_else(|| {
                Refusal::new(Code::TooLarge, "a GraphQL request may hold at most 1 MiB of queries")
            })?;
        let document = parse(&query)?;
        let found = find_mutations(&document)?;
        for update in TRASHING.iter().filter(|update| found.contains(**update)) {
            if sets_trashed(&document, variables) {
                mutations.insert(format!("{update}.{TRASHED}"));
            }
        }
        check_aliases(service, &document)?;
        if service.body_check == Some(BodyCheck::Github) && !found.is_empty() {
            starts_agent |= found.iter().any(|name| github::is_in_graphql(name))
                || has_input(&document, variables, github::is_in_graphql)?;
        }
        mutations.extend(found);
        json::check_count(mutations.len())?;
    }
    Ok(Details {
        mutations: Some(mutations.into_iter().collect()),
        starts_agent,
        ..Details::default()
    })
}

fn parse(query: &str) -> Result<Document, Refusal> {
    // Parsers differ on whether these end a comment.
    let is_odd =
        |c: char| (c.is_control() && c != '\n' && c != '\t') || c == '\u{2028}' || c == '\u{2029}';
    if query.split("\r\n").any(|line| line.contains(is_odd)) {
        return Err(unreadable("it has a control character"));
    }
    let tree = Parser::new(query).recursion_limit(MAX_DEPTH).token_limit(MAX_TOKENS).parse();
    if let Some(error) = tree.errors().next() {
        return Err(unreadable(error.message()));
    }
    Ok(tree.document())
}

/// Every operation of the document counts, whichever `operationName` picks.
fn find_mutations(document: &Document) -> Result<BTreeSet<String>, Refusal> {
    let mut mutations = BTreeSet::new();
    let mut fragments = BTreeMap::<String, Vec<SelectionSet>>::new();
    let mut roots = Vec::new();
    for definition in document.definitions() {
        match definition {
            Definition::OperationDefinition(operation) => {
                if operation.operation_type().is_some_and(|kind| kind.mutation_token().is_some()) {
                    roots.extend(operation.selection_set());
                }
            }
            Definition::FragmentDefinition(fragment) => {
                let name = text(fragment.fragment_name().and_then(|name| name.name()));
                fragments.entry(name).or_default().extend(fragment.selection_set());
            }
            _ => return Err(unreadable("it defines a schema")),
        }
    }
    while let Some(set) = roots.pop() {
        for selection in set.selections() {
            match selection {
                Selection::Field(field) => match text(field.name()) {
                    name if name.len() > MAX_NAME => return Err(unreadable("a name is too long")),
                    name if name == "__typename" => {}
                    name => drop(mutations.insert(name)),
                },
                Selection::InlineFragment(fragment) => roots.extend(fragment.selection_set()),
                Selection::FragmentSpread(spread) => {
                    let name = text(spread.fragment_name().and_then(|name| name.name()));
                    roots.extend(fragments.remove(&name).unwrap_or_default());
                }
            }
        }
    }
    Ok(mutations)
}

/// A secret in a response is found by its field's name, which an alias would change. And under
/// a token's name, a text of the sandbox's choosing would get a placeholder.
fn check_aliases(service: &Service, document: &Document) -> Result<(), Refusal> {
    let operations = || service.operations.iter().filter(|it| it.mutations.is_some());
    let masked = field_names(operations().flat_map(|it| it.masks.iter()));
    let issued = field_names(operations().flat_map(|it| it.issues.iter()));
    for field in document.syntax().descendants().filter_map(Field::cast) {
        let Some(alias) = field.alias() else { continue };
        let (name, alias) = (text(field.name()), text(alias.name()));
        if masked.contains(name.as_str()) {
            return Err(Refusal::bad_request(format!("`{name}` is masked, so it takes no alias"))
                .fix("ask for it under its own name"));
        } else if issued.contains(alias.as_str()) {
            return Err(Refusal::bad_request(format!(
                "`{alias}` names a token, so it is no alias"
            ))
            .fix("choose another alias"));
        }
    }
    Ok(())
}

/// The `data` that a response starts with is no field.
fn field_names<'a>(pointers: impl Iterator<Item = &'a JsonPointer>) -> BTreeSet<&'a str> {
    let names = pointers.flat_map(|pointer| pointer.names().enumerate());
    names.filter(|it| *it != (0, "data")).map(|(_, name)| name).collect()
}

/// Whether the name of an input field, or a string, `is_wanted`: in the document or its variables.
fn has_input(
    document: &Document,
    variables: Option<&RawValue>,
    is_wanted: fn(&str) -> bool,
) -> Result<bool, Refusal> {
    let nodes = || document.syntax().descendants();
    let mut is_found = nodes().filter_map(ObjectField::cast).any(|it| is_wanted(&text(it.name())));
    for literal in nodes().filter_map(StringValue::cast) {
        let literal = literal.syntax().text().to_string();
        is_found |= is_wanted(&match literal.strip_prefix("\"\"\"") {
            Some(block) => block.trim_end().trim_end_matches('"').to_owned(),
            None => serde_json::from_str(&literal.replace('\t', " ")).map_err(json::unreadable)?,
        });
    }
    // Some servers parse variables that come as a string.
    let inner = variables.and_then(|it| serde_json::from_str::<String>(it.get()).ok());
    let inner = inner.as_ref().filter(|it| !it.is_empty()).map(|it| json::parse(it.as_bytes()));
    for string in inner.transpose()?.or(variables).into_iter().flat_map(json::strings) {
        is_found |= is_wanted(&string?.0);
    }
    Ok(is_found)
}

fn sets_trashed(document: &Document, variables: Option<&RawValue>) -> bool {
    let mut inputs = document.syntax().descendants().filter_map(ObjectField::cast);
    inputs.any(|field| text(field.name()) == TRASHED)
        || variables.is_some_and(|variables| json::might_have_key(variables, TRASHED))
}

fn text(name: Option<Name>) -> String {
    name.map(|name| name.text().to_string()).unwrap_or_default()
}

fn unreadable(why: &str) -> Refusal {
    Refusal::bad_request(format!("the GraphQL query cannot be read: {why:.200}"))
}
