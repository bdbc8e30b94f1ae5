//! Turning `service.operation(args)` into a request. An argument stays data.

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{Method, Request};
use percent_encoding::utf8_percent_encode;
use serde_json::{Map, Value};

use super::path::Path;
use super::{Facts, Operation, PathPattern, Permissions, Service, Site};
use crate::domain::form::RESERVED;
use crate::domain::{Code, Origin, PathPlace, Place, Refusal};

impl Permissions {
    /// Sets the arguments that the operation's path takes from the session's variables.
    pub fn add_variables(&self, operation: &Operation, args: &mut Map<String, Value>) {
        for name in operation.endpoints[0].path.iter().flat_map(PathPattern::variables) {
            args.extend(self.variable(name).map(|value| (name.to_owned(), value.into())));
        }
    }
}

impl Service {
    /// Sets the arguments in which the operation has its credential: a `{name}` of its path, or a field.
    pub fn add_placeholder(
        &self,
        operation: &Operation,
        held: &str,
        args: &mut Map<String, Value>,
    ) {
        let pattern = operation.endpoints[0].pattern();
        let name = |place: &PathPlace| {
            Some(pattern.strip_prefix(place.prefix())?.strip_prefix('{')?.split_once('}')?.0)
        };
        args.extend(self.path_places().filter_map(name).map(|name| (name.to_owned(), held.into())));
        let keys = operation.credential_fields.first().and_then(|it| it.keys().split_last());
        let Some((last, outer)) = keys else { return };
        let object = outer.iter().try_fold(args, |object, key| {
            object.entry(key).or_insert_with(|| Map::new().into()).as_object_mut()
        });
        if let Some(object) = object {
            object.insert(last.clone(), held.into());
        }
    }

    /// `args` fill the `{names}` of the path. The rest become the query, or the JSON body.
    ///
    /// The request's URI is in origin form, and it has no credential.
    pub fn call(
        &self,
        operation: &str,
        mut args: Map<String, Value>,
    ) -> Result<(Origin, Request<Bytes>), Refusal> {
        let name = format!("{}.{operation:.100}", self.name);
        let operation = self.operation(operation).ok_or_else(|| {
            Refusal::new(Code::NotAllowed, format!("there is no operation {name:?}"))
                .fix("GET /api/session lists the operations that this session holds")
        })?;
        let endpoint = &operation.endpoints[0];
        let pattern = endpoint.path.as_ref().filter(|path| !path.as_str().contains('*'));
        let method = endpoint.methods.names().next().and_then(|name| name.parse::<Method>().ok());
        let (Some(pattern), Some(method), false, false) =
            (pattern, method, endpoint.methods.is_any(), self.kind.is_storage())
        else {
            return Err(Refusal::bad_request(format!(
                "{name} is not one fixed request, so it cannot be called by name"
            ))
            .fix("send the request itself, or for a file use POST /api/presign"));
        };
        let origin = match endpoint.site.as_ref().filter(|site| !site.host.matches(&self.base.host))
        {
            Some(site) => {
                Site::authority(site).map_or(self.base.clone(), |to| Origin::new(to, true))
            }
            None => self.base.clone(),
        };

        let mut target = fill(pattern.as_str(), &mut args)?;
        let in_query = [Method::GET, Method::HEAD, Method::DELETE].contains(&method)
            && operation.moves.is_none();
        let mut request = Request::builder()
            .method(&method)
            .header(HOST, origin.host_header())
            .header(ACCEPT, "application/json");
        let body = if in_query {
            target.push_str(&self.query(&args)?);
            Bytes::new()
        } else {
            let body = Bytes::from(Value::Object(args).to_string());
            request =
                request.header(CONTENT_TYPE, "application/json").header(CONTENT_LENGTH, body.len());
            body
        };
        let mut request = (request.uri(target).body(body))
            .map_err(|_| Refusal::bad_request("the arguments are too long for a URL"))?;
        request.headers_mut().extend(self.call_headers.clone());

        // An argument such as `export` or `..` would make it another operation.
        let target = request
            .uri()
            .path_and_query()
            .cloned()
            .unwrap_or(http::uri::PathAndQuery::from_static("/"));
        let facts = Facts::new(origin, method, target);
        if !Path::read(facts.target.path())
            .is_ok_and(|path| self.is_first_choice(endpoint, &facts, &path))
        {
            return Err(Refusal::bad_request(format!(
                "an argument would change the path of {name}"
            )));
        }
        Ok((facts.origin, request))
    }

    fn is_first_choice(&self, endpoint: &super::Endpoint, facts: &Facts, path: &Path<'_>) -> bool {
        let literal =
            |endpoint: &super::Endpoint| endpoint.path.as_ref().map_or(0, |p| p.literal_len());
        let folded = path.folded();
        let mut others = self.operations.iter().flat_map(|operation| &operation.endpoints);
        endpoint.surely_matches(facts, path)
            && !others.any(|other| {
                literal(other) > literal(endpoint) && other.might_match(facts, &folded)
            })
    }

    fn query(&self, args: &Map<String, Value>) -> Result<String, Refusal> {
        let mut pairs = Vec::new();
        for (name, value) in args.iter().filter(|(_, value)| !value.is_null()) {
            if self.places.iter().any(|place| matches!(place, Place::Query { key } if key == name))
            {
                return Err(Refusal::bad_request(format!(
                    "`{name}` is where Postern puts the credential"
                )));
            }
            for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                pairs.push(format!("{}={}", encode(name), encode(&scalar(name, item)?)));
            }
        }
        Ok(if pairs.is_empty() { String::new() } else { format!("?{}", pairs.join("&")) })
    }
}

fn fill(pattern: &str, args: &mut Map<String, Value>) -> Result<String, Refusal> {
    let mut path = String::new();
    for (index, part) in pattern.split(['{', '}']).enumerate() {
        if index % 2 == 0 {
            path.push_str(part.strip_suffix('$').unwrap_or(part));
            continue;
        }
        let name = part.trim_end_matches('+');
        let value = args.get(name).map(|value| scalar(name, value)).transpose()?;
        let value = (value.filter(|value| !value.is_empty()))
            .ok_or_else(|| Refusal::bad_request(format!("`args` needs a value for `{name}`")))?;
        let is_rest_of_path = part.ends_with('+') && pattern.ends_with(&format!("{{{part}}}"));
        path.push_str(&if is_rest_of_path {
            encode(&value).replace("%2F", "/")
        } else {
            encode(&value)
        });
    }
    for name in pattern.split(['{', '}']).skip(1).step_by(2) {
        args.remove(name.trim_end_matches('+'));
    }
    Ok(path)
}

fn scalar(name: &str, value: &Value) -> Result<String, Refusal> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(Refusal::bad_request(format!(
            "{name:.100?} goes in the URL, so it must be a string, a number or a boolean"
        ))),
    }
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}
