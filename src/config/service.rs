//! `[service.NAME]`, laid over its preset.

mod base_path;
pub mod google;
mod places;
mod postgres;

use std::sync::Arc;

use http::HeaderMap;
use serde::de::DeserializeOwned;

use super::diagnostic::Diagnostic;
use super::profile;
use super::value::{Table, Value};
use super::{auth, builtin, keys};
use crate::domain::{Auth, Authenticator, GoogleProject, NEEDS_POSTGRES, Origin};
use crate::policy::{
    Cost, Effect, Endpoint, JsonPointer, Operation, Ports, RegistryLimits, Router, Rule, RuleSet,
    Service, ServiceKind, Site,
};

/// The name of the one operation of a service that names none.
const ONLY_OPERATION: &str = "all";
/// Starts an entry of `request` that is a rule for the signed URLs which the operation hands out.
const SIGNED: &str = "signed ";

/// A service with a mistake may be left out.
pub fn read_all(entries: &[Value<'_>]) -> Vec<Arc<Service>> {
    let mut services = Vec::new();
    for &entry in entries {
        services.extend(read(entry, services.len()).map(Arc::new));
    }
    services
}

fn read(entry: Value<'_>, index: usize) -> Option<Service> {
    let mut table = entry.table(keys::SERVICE);
    let mut preset = None;
    if let Some(value) = table.get("preset") {
        let (name, defaults) = builtin::preset(value)?;
        table.fall_back_on(defaults);
        preset = Some(name.to_owned());
    }
    let auth = auth::read(&table);
    let authenticator = auth::authenticator(&table, auth.as_ref());
    let project = authenticator.as_ref().and_then(Authenticator::project);
    let is_s3 = table.get("prefixes").is_some();
    if let Some(stray) =
        ["bucket", "endpoint", "kms_keys"].iter().find_map(|key| table.get(key)).filter(|_| !is_s3)
    {
        stray.error::<()>(format!("`{}` goes with preset = \"s3\"", stray.key));
    }
    let (bucket, origins) = is_s3.then(|| auth::bucket(&table)).flatten().unzip();
    let is_database = table.get("postgres").is_some();
    let database = is_database.then(|| postgres::read(&table, auth.as_ref())).flatten();
    let takes_lease = is_database && matches!(auth, Some(Auth::Key(_)));
    if !takes_lease && auth.iter().flat_map(Auth::secrets).any(|it| it.lease_path().is_some()) {
        table.get("secret").unwrap_or(entry).error::<()>(NEEDS_POSTGRES);
    }
    let reach = if is_database {
        database.as_ref().map(postgres::reach)
    } else if is_s3 {
        origins.map(|origins| in_bucket(&table, &origins))
    } else if matches!(auth, Some(Auth::Google { .. })) && project.is_none() {
        None
    } else {
        reach(&table, auth.as_ref(), project)
    };
    let registry = table.get("registry").map(|_| registry(&table.table("registry")));
    let (mut operations, base_overlap) = operations(&table, reach.as_ref(), project);
    let places = if is_database { Vec::new() } else { places::read(&table, &mut operations) };
    let base_url_env = table
        .entries("base_url_env")
        .into_iter()
        .filter_map(|entry| Some((variable(entry, entry.key)?, folder(entry.text()?))));
    let call_headers = table
        .entries("call_headers")
        .into_iter()
        .filter_map(|entry| Some((entry.accept(entry.key.parse())?, entry.parsed()?)));
    let call_headers: HeaderMap = call_headers.collect();
    let base_url_env = base_url_env.collect();
    let shape = table.read("placeholder_shape", Value::parsed).unwrap_or_default();
    let fixed_placeholder = table.read("placeholder", fixed_placeholder);
    let foreign = table.read("foreign_credentials", |value| value.choice(keys::ALLOW_OR_DENY));
    let requires_placeholder = table.read("require_placeholder", Value::flag).unwrap_or(false);
    let body_check = table.read("inspect", |value| variant(value.choice(keys::BODY_CHECKS)?));
    let env = table.list("env", |value| variable(value, value.text()?));
    let error_shape = table.read("errors", |value| variant(value.choice(keys::ERROR_SHAPES)?));
    let provider = table.read("provider", Value::string);
    let presets_hosts = table.all("hosts").nth(table.own("hosts").iter().count());
    let is_other_host = table.own("provider").is_none()
        && presets_hosts.is_some_and(|hosts| {
            let base = reach.as_ref().map(|reach| reach.base.host.to_string()).unwrap_or_default();
            let is_base = |host: &str| base.ends_with(host.rsplit('}').next().unwrap_or(host));
            !hosts.items().into_iter().filter_map(Value::text).any(is_base)
        });
    if let Some(value) = table.get("preset").filter(|_| auth.is_none()) {
        value.warn(
            "the service has no secret, so its requests go without one",
            "add secret = \"env:NAME\"".to_owned(),
        );
    }
    let Reach { sites, base, base_path } = reach?;
    if let (Some(at), Some(ServiceKind::Registry(limits))) = (table.own("registry"), &registry) {
        at.accept(limits.validate(&sites, &operations));
    }
    Some(Service {
        name: entry.key.to_ascii_lowercase().into(),
        index,
        sites,
        kind: (database.map(ServiceKind::Postgres))
            .or(bucket.map(ServiceKind::S3))
            .or(registry)
            .unwrap_or(ServiceKind::Http),
        auth,
        authenticator: authenticator.unwrap_or(Authenticator::Token),
        places,
        shape,
        fixed_placeholder,
        allows_foreign: foreign == Some("allow"),
        requires_placeholder,
        body_check,
        issues_tokens: operations.iter().any(|it| !it.issues.is_empty()),
        env,
        base_url_env,
        base,
        base_path,
        base_overlap,
        call_headers,
        error_shape: error_shape.unwrap_or_default(),
        provider,
        is_other_host,
        preset,
        router: Router::new(&operations),
        operations,
    })
}

fn registry(table: &Table<'_>) -> ServiceKind {
    let patterns =
        |key| table.get(key).map(|list| profile::name_patterns(list, RegistryLimits::pattern));
    ServiceKind::Registry(RegistryLimits { repos: patterns("repos"), push: patterns("push") })
}

/// The secrets in responses, as a service or an operation lists them.
#[derive(Default)]
struct SecretFields {
    issues: Vec<JsonPointer>,
    masks: Vec<JsonPointer>,
}

impl SecretFields {
    /// With what the table lists in the place of these.
    fn under(&self, table: &Table<'_>) -> Self {
        let list = |key, inherited: &Vec<_>| {
            table.get(key).map_or_else(|| inherited.clone(), |it| it.list(Value::parsed))
        };
        Self { issues: list("issues", &self.issues), masks: list("masks", &self.masks) }
    }

    fn add_to(&self, operation: Operation) -> Operation {
        let masks = self.masks.iter().chain(&self.issues).cloned().collect();
        Operation { issues: self.issues.as_slice().into(), masks, ..operation }
    }
}

/// Where a service is.
struct Reach {
    sites: Vec<Site>,
    base: Origin,
    base_path: String,
}

fn reach(table: &Table<'_>, auth: Option<&Auth>, project: Option<&GoogleProject>) -> Option<Reach> {
    let url =
        table.read("base_url", |value| if auth.is_some() { value.tls_url() } else { value.url() });
    let sites = match (&url, table.own("hosts")) {
        (Some((_, origin)), None) => vec![site_of(origin)],
        (None, None) if table.get("base_url").is_some() => return None,
        _ => match project.filter(|_| table.get("hosts").is_none()) {
            Some(project) => project.regions.iter().flat_map(|it| google::site(it)).collect(),
            None => sites(table)?,
        },
    };
    let Some((url, base)) = url else {
        let Some(first) = sites.iter().find_map(Site::authority) else {
            return table.need("base_url").and(None);
        };
        let tls = first.port != 80;
        return Some(Reach { sites, base: Origin::new(first, tls), base_path: String::new() });
    };
    if !sites.iter().any(|site| site.matches(&base.host, base.port)) {
        return table
            .get("base_url")?
            .error(format!("{} is not among the service's `hosts`", base.authority()));
    }
    Some(Reach { sites, base, base_path: folder(url.path()) })
}

fn in_bucket(table: &Table<'_>, origins: &[Origin]) -> Reach {
    if let Some(stray) = table.get("hosts").or(table.get("base_url")) {
        stray.error::<()>("a bucket's hosts follow from its `region` or its `endpoint`");
    }
    Reach {
        sites: origins.iter().map(site_of).collect(),
        base: origins[0].clone(),
        base_path: String::new(),
    }
}

fn sites(table: &Table<'_>) -> Option<Vec<Site>> {
    let name = table.at.key;
    if table.get("hosts").is_none()
        && table.get("preset").is_none()
        && builtin::preset_names().any(|preset| preset == name)
    {
        let problem = Diagnostic::error(
            Some(table.at.key_span()),
            format!("`{name}` needs `preset` or `hosts`"),
        );
        table.at.report.add(problem.help(format!("add preset = \"{name}\"")));
        return None;
    }
    let hosts = table.need("hosts")?;
    let site = |value: Value<'_>| {
        let mut text = value.string()?;
        if text.contains("{region}") {
            text = text.replace("{region}", &auth::region(table)?);
        }
        let site = value.accept(Site::from_url(&text))?;
        if site.host.is_publicly_registrable() {
            let help =
                "name each host, or a domain that only its owner can add names to".to_owned();
            return value.error_with(
                format!(
                    "anybody can get a name that {text:?} covers, and would be sent the secret"
                ),
                help,
            );
        }
        Some(site)
    };
    let sites: Vec<Option<Site>> = hosts.items().into_iter().map(site).collect();
    if sites.is_empty() {
        return hosts.error("a service needs at least one host");
    }
    sites.into_iter().collect()
}

fn site_of(origin: &Origin) -> Site {
    let ports = if Ports::Web.contains(origin.port) { Ports::Web } else { Ports::One(origin.port) };
    Site { host: origin.host.clone().into(), ports }
}

/// The preset's and the service's own, which replace those of the same name. Also gives
/// [`Service::base_overlap`].
fn operations(
    table: &Table<'_>,
    reach: Option<&Reach>,
    project: Option<&GoogleProject>,
) -> (Vec<Arc<Operation>>, String) {
    let fields = SecretFields::default().under(table);
    if table.get("operations").is_none() {
        let name = table.get("postgres").map_or(ONLY_OPERATION, |_| postgres::OPERATION);
        let only = fields.add_to(Operation::new(name, vec![Endpoint::EVERYTHING]));
        return (vec![Arc::new(only)], String::new());
    }
    let operation = |entry| operation(entry, &fields);
    let own = table.own("operations").map(Value::entries).unwrap_or_default();
    let mut names: foldhash::HashSet<&str> = own.iter().map(|entry| entry.key).collect();
    let inherited = table
        .all("operations")
        .skip(table.own("operations").iter().count())
        .flat_map(Value::entries);
    let mut operations: Vec<Operation> =
        inherited.filter(|entry| names.insert(entry.key)).filter_map(operation).collect();
    let overlap = reach.and_then(|reach| move_under_base(table, reach, &mut operations));

    let is_elsewhere = |named: &Site| {
        reach.is_some_and(|reach| !reach.sites.iter().any(|site| site.host.overlaps(&named.host)))
    };
    // With other `hosts` than its own, a preset's operations apply to all of them.
    for endpoint in operations.iter_mut().flat_map(|operation| &mut operation.endpoints) {
        endpoint.site.take_if(|site| is_elsewhere(site));
    }
    operations.extend(own.into_iter().filter_map(|entry| {
        let operation = operation(entry)?;
        let mut named = operation.endpoints.iter().filter_map(|endpoint| endpoint.site.as_ref());
        match named.find(|site| is_elsewhere(site)) {
            Some(site) => entry.error(format!("{} is not among the service's `hosts`", site.host)),
            None => Some(operation),
        }
    }));
    if let Some((project, reach)) = project.zip(reach) {
        for operation in &mut operations {
            table.at.accept(google::pin(operation, project, &reach.sites));
        }
    }
    (operations.into_iter().map(Arc::new).collect(), overlap.unwrap_or_default().to_owned())
}

/// A service that lists `hosts` as well may be reached at their root too.
fn move_under_base<'a>(
    table: &Table<'_>,
    reach: &'a Reach,
    inherited: &mut [Operation],
) -> Option<&'a str> {
    let url = table.get("base_url")?;
    let first_host = table.all("hosts").last().and_then(|hosts| hosts.items().first()?.text());
    let api = first_host.and_then(|host| Site::from_url(host).ok());
    let keeps_root = table.own("hosts").is_some();
    url.accept(base_path::apply(&reach.base_path, inherited, api.as_ref(), keeps_root))
}

fn operation(entry: Value<'_>, fields: &SecretFields) -> Option<Operation> {
    let is_plain = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
    if !(1..=100).contains(&entry.key.len()) || !entry.key.bytes().all(is_plain) {
        return entry
            .error("the name of an operation is 1 to 100 letters, digits, `-`, `_` and `.`");
    }
    if !entry.is_table() {
        return Some(fields.add_to(requests(entry.key, entry)?));
    }
    let table = entry.table(keys::OPERATION);
    let meter = table.read("meter", |value| value.choice(keys::METERS));
    Some(fields.under(&table).add_to(Operation {
        cost: meter.map_or(Cost::Free, |name| variant(name).map_or(Cost::Unmetered, Cost::Metered)),
        takes_output_limit: table.read("output_limit", Value::flag).unwrap_or(true),
        counts_tokens: table.read("counts_tokens", Value::flag).unwrap_or(false),
        everyday: table.read("everyday", Value::flag).unwrap_or(true),
        mutations: table.get("mutations").map(profile::names),
        any_repo: table.read("any_repo", Value::flag).unwrap_or(false),
        moves: table.read("moves", Value::parsed),
        ..requests(entry.key, table.need("request")?)?
    }))
}

/// A free, everyday operation.
fn requests(name: &str, list: Value<'_>) -> Option<Operation> {
    let (mut endpoints, mut signed_urls, mut is_valid) = (Vec::new(), Vec::new(), true);
    for entry in list.items() {
        let read = entry.text().and_then(|text| match text.strip_prefix(SIGNED) {
            Some(rule) => entry
                .accept(Rule::parse(rule, Effect::Allow, entry.span().rule(text)))
                .map(|rule| signed_urls.push(rule)),
            None => entry.parsed().map(|endpoint| endpoints.push(endpoint)),
        });
        is_valid &= read.is_some();
    }
    if endpoints.is_empty() {
        return if is_valid { list.error("an operation needs at least one request") } else { None };
    }
    Some(Operation { signed_urls: RuleSet::new(signed_urls), ..Operation::new(name, endpoints) })
}

fn variant<T: DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_value(name.into()).ok()
}

/// Empty, or with a slash at its start and none at its end.
fn folder(path: &str) -> String {
    format!("/{}", path.trim_matches('/')).trim_end_matches('/').to_owned()
}

fn variable(at: Value<'_>, name: &str) -> Option<String> {
    let name = name.strip_prefix('$').unwrap_or(name);
    let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    if is_plain && name.starts_with(|c: char| !c.is_ascii_digit()) {
        return Some(name.to_owned());
    }
    at.error("the name of a variable is letters, digits and `_`, such as CRM_API_KEY")
}

fn fixed_placeholder(value: Value<'_>) -> Option<String> {
    let text = value.string()?;
    if text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.~:".contains(&b)) {
        return Some(text);
    }
    value.error("a placeholder holds only letters, digits and `-_.~:`")
}
