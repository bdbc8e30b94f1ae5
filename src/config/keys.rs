//! Every key of a config. The check for unknown keys and the JSON Schema both come from here.

use serde_json::{Map, Value, json};

use ValueKind::{Choice, Dollars, Flag, List, Named, Number, Or, Table, Text};

pub type Keys = &'static [Key];

pub struct Key {
    pub name: &'static str,
    pub kind: ValueKind,
    pub about: &'static str,
}

pub enum ValueKind {
    Text,
    Flag,
    Number,
    Dollars,
    Choice(&'static [&'static str]),
    /// Or one item alone.
    List(&'static ValueKind),
    Table(Keys),
    /// A table whose keys are the user's own.
    Named(&'static ValueKind),
    Or(&'static ValueKind, &'static ValueKind),
}

const TEXTS: ValueKind = List(&Text);
const TEXT_OR_OFF: ValueKind = Or(&Text, &Flag);
const ID: ValueKind = Or(&Text, &Number);

macro_rules! keys {
    ($($name:ident: $kind:expr, $about:literal;)*) => {
        &[$(Key { name: stringify!($name), kind: $kind, about: $about }),*]
    };
}

pub const METERS: &[&str] = &[
    "anthropic-messages",
    "openai-chat",
    "openai-responses",
    "openai-embeddings",
    "openai-search",
    "gemini",
    "bedrock-converse",
    "bedrock-invoke",
    "unmetered",
];
pub const ERROR_SHAPES: &[&str] =
    &["plain", "anthropic", "openai", "gemini", "aws", "s3", "registry"];
pub const LOGINS: &[&str] = &["token", "approle", "kubernetes"];
pub const POSTGRES_AUTH: &[&str] = &["scram-sha-256-plus", "scram-sha-256", "md5", "password"];
pub const PLATFORMS: &[&str] = &["daytona", "vercel"];
pub const MODES: &[&str] = &["enforce", "observe"];
pub const ALLOW_OR_DENY: &[&str] = &["allow", "deny"];
pub const BODY_CHECKS: &[&str] = &["github", "slack"];
pub const UNKNOWN_MODELS: &[&str] = &["estimate", "refuse"];
pub const EXPECTATIONS: &[&str] = &["allow", "deny", "observe", "tunnel"];

pub const TOP: Keys = keys! {
    state_dir: Text, "The folder of the CA, the admin tokens and the database";
    audit: Text, "The audit log's file, in place of standard output";
    include: TEXTS, "Files, or globs of files, with more services, profiles and tests";
    deny: TEXTS, "Rules that refuse a request under every profile";
    workers: Number, "Threads that serve sandboxes";
    max_memory: Text, "What all sessions together can make this node hold, such as \"2 GiB\"";
    drain_timeout: Text, "How long open streams may go on after SIGTERM";
    upgrade_timeout: Text, "How long open streams may go on in the old process after `postern upgrade`";
    ledger_retention: Text, "How long ledger entries and ended sessions are kept";
    event_retention: Text, "How long events are kept";
    max_events: Number, "How many events are kept";
    session_metrics: Flag, "Whether metrics have a series for each session";
    admin_token: Text, "A reference to the admin API's token, in place of one made on first start";
    admin_read_token: Text, "A reference to the read-only token";
    listen: Table(LISTEN), "Where Postern listens";
    issuer: List(&Table(ISSUER)), "Hosted platforms whose JWTs name a session";
    docker: Table(DOCKER), "The Docker or Podman whose labelled containers get sessions";
    kubernetes: Table(KUBERNETES), "The namespaces whose labelled pods get sessions";
    ca: Table(CA), "An imported CA, in place of one made on first start";
    fleet: Table(FLEET), "What several nodes share";
    upstream: Table(UPSTREAM), "How upstreams are reached";
    vault: Table(VAULT), "HashiCorp Vault or OpenBao, and the caching of all secrets";
    webhook: List(&Table(WEBHOOK)), "Where events are sent";
    captures: Table(CAPTURES), "How much of what is captured is kept, and for how long";
    run: Table(RUN), "The flags of `postern run`";
    prices: Table(PRICES), "Where the price table comes from";
    price: Named(&Table(PRICE)), "Prices by model, in dollars per million tokens";
    service: Named(&Table(SERVICE)), "Outside APIs, by name";
    profile: Named(&Table(PROFILE)), "What each kind of sandbox may do, by name";
    test: List(&Table(TEST)), "Requests whose decision `postern check` verifies";
};

/// The keys of [`TOP`] that an included file may have.
pub const INCLUDED: Keys = TOP.split_at(TOP.len() - 3).1;

const CAPTURES: Keys = keys! {
    max_body: Text, "How much of each body is kept, such as \"4 MiB\"";
    max_session_size: Text, "What one session's captures may take. Later requests are only counted";
    max_size: Text, "What all captures may take. The oldest are deleted";
    retention: Text, "How long a capture is kept";
};

const PAIR: Keys = keys! {
    cert: Text, "A reference to the certificate and its chain, in PEM";
    key: Text, "A reference to the private key, in PEM";
};

const LISTEN: Keys = keys! {
    transparent: TEXT_OR_OFF, "Where the firewall rules send TCP";
    dns: TEXT_OR_OFF, "Where the firewall rules send DNS";
    proxy: TEXT_OR_OFF, "CONNECT, SOCKS5, absolute URLs, /gateway and /api";
    admin: TEXT_OR_OFF, "The admin API and the console";
    metrics: TEXT_OR_OFF, "/metrics, /healthz and /readyz";
    public_url: Text, "How sandboxes reach the proxy listener";
    proxy_tls: Table(PAIR), "TLS for the proxy listener";
    admin_tls: Table(PAIR), "TLS for the admin listener";
    admin_in_clear: Flag, "Lets the admin listener go without TLS beyond loopback";
    proxy_protocol_from: TEXTS, "The load balancers that send a PROXY protocol header";
};

pub const ISSUER: Keys = keys! {
    platform: Choice(PLATFORMS), "daytona or vercel";
    url: Text, "The `iss` of its JWTs";
    keys_url: Text, "Where it publishes its keys, as a JWK Set";
    audience: Text, "The URL by which the platform reaches the proxy listener";
    claims: Named(&TEXTS), "The values that claims must have, such as your team's id";
    session: Text, "The session that a JWT names: a prefix and one claim, such as \"vercel-{sandbox_name}\"";
};

pub const DOCKER: Keys = keys! {
    socket: Text, "The socket of Docker's or Podman's API";
    token_file: Text, "The file with the orchestrator's token of the firewall's helper";
    daemon_config: Text, "Docker's daemon.json";
    network: Named(&Table(DOCKER_NETWORK)), "The networks of sandboxes, by name";
};

pub const DOCKER_NETWORK: Keys = keys! {
    profiles: TEXTS, "The profiles that the label `postern.profile` may name";
    pools: TEXTS, "The pools that the label `postern.pool` may name. The first is the default";
    subnet: Text, "The addresses that the network is made with";
};

pub const KUBERNETES: Keys = keys! {
    namespace: Named(&Table(NAMESPACE)), "What the pods of each namespace may name";
    label_prefix: Text, "What comes before the names of Postern's labels, such as \"sandbox.users.io/\"";
    outage_grace: Text, "How long addresses still identify pods once they cannot be watched";
    api: Text, "The API server's URL, in place of that of Postern's own cluster";
    ca_file: Text, "The file of the API server's CA, in place of the service account's";
    token: Text, "A reference to a token for the API server, in place of the service account's";
};

pub const NAMESPACE: Keys = keys! {
    profiles: TEXTS, "The profiles that its pods may name";
    pools: TEXTS, "The pools that its pods may name. The first is the default";
};

const CA: Keys = keys! {
    cert: Text, "A reference to the certificate and its chain, in PEM";
    key: Text, "A reference to the private key, in PEM";
    previous: Table(PAIR), "The CA before this one, which running sandboxes still trust";
};

const FLEET: Keys = keys! {
    store: Text, "A reference to a PostgreSQL URL";
    token_key: Text, "A reference to the key that tokens come from, the same on every node";
    secret_key: TEXTS, "References to the keys of stored secrets, the same on every node. The first encrypts";
    network: Text, "The scope of source addresses on this node";
    lease: Text, "How long a node that is cut off from the store serves the sessions that it knows";
};

const UPSTREAM: Keys = keys! {
    extra_roots: TEXTS, "PEM files of CAs to trust beside the system's";
    private_hosts: TEXTS, "Hosts that may resolve to private addresses";
    connect_to: Named(&Text), "For a host and port, where to dial in its place";
    resolvers: TEXTS, "DNS servers, in place of the system's";
    proxy: Text, "A corporate proxy, such as \"http://proxy.corp.example:8080\"";
    proxy_credentials: Text, "A reference to its user:password";
    proxy_resolves: Flag, "Gives that proxy names, not addresses that Postern has vetted";
    no_proxy: TEXTS, "Hosts that are dialled without that proxy";
    connect_timeout: Text, "How long a connection may take to open";
    answer_timeout: Text, "How long an upstream may take to begin its response";
};

const VAULT: Keys = keys! {
    address: Text, "Its URL, in place of VAULT_ADDR";
    namespace: Text, "Its namespace";
    auth: Table(LOGIN), "How to log in, in place of VAULT_TOKEN";
    refresh: Text, "How often a secret that is in use is read again";
    outage_grace: Text, "How long the last value serves while its source is down";
};

const LOGIN: Keys = keys! {
    method: Choice(LOGINS), "token, approle or kubernetes";
    mount: Text, "Where the method is mounted, if not under its own name";
    token: Text, "A reference to a Vault token";
    role_id: Text, "The AppRole's id";
    secret_id: Text, "A reference to the AppRole's secret id";
    role: Text, "The Kubernetes role";
    jwt: Text, "A reference to the service account's token";
};

pub const WEBHOOK: Keys = keys! {
    url: Text, "Where each event is posted";
    secret: TEXTS, "A reference to the signing key, which is whsec_ and base64";
    events: TEXTS, "Globs of the types to send, such as \"budget.*\"";
    name: Text, "Names it in logs and metrics, and keeps its place when the URL changes";
    in_clear: Flag, "Lets it go without TLS beyond loopback";
};

const RUN: Keys = keys! {
    profile: Text, "The profile to start from, if not `default`";
    agents: TEXTS, "The agents that the command starts, if that is not its own name";
    allow: TEXTS, "Rules that let a request through, with no secret";
    tunnel: TEXTS, "Hosts and ports that are relayed unread";
    services: TEXTS, "Services, presets, or globs of service.operation";
    secrets: Named(&Text), "For a service, a reference to its key";
    provider_tools: TEXTS, "Globs of the tools that a model provider may run on the network";
    budget_usd: Dollars, "The most that one run's model calls may cost";
    pool: Text, "A pool that runs also spend from";
    observe: Flag, "Lets through what no rule allows, and lists it";
    capture: Flag, "Keeps the command's requests and responses";
    ask: Flag, "Holds what no rule allows until you approve or deny it";
    ports: List(&ID), "Ports of the sandbox to publish on this machine's loopback";
    read: TEXTS, "Files and folders to show";
    write: TEXTS, "Files and folders that the command may change";
    hide: TEXTS, "Files and folders to hide";
    reveal: TEXTS, "Logins, settings and sockets to show with their secrets";
    env: TEXTS, "Variables to pass on, though their names suggest a credential";
    timeout: Text, "How long the command may run";
    audit: Text, "A file to append the audit log to";
    summary: Text, "A file to write the summary to, as JSON";
    quiet: Flag, "Prints nothing of the summary but what was done to files";
};

const PRICES: Keys = keys! {
    source: TEXT_OR_OFF, "A URL, file:PATH, or \"off\" for the built-in table alone";
    unknown: Choice(UNKNOWN_MODELS), "Whether a model with no price gets the highest of its family, or is refused under a budget";
};

pub const PRICE: Keys = keys! {
    input: Dollars, "Dollars per million input tokens";
    output: Dollars, "Dollars per million output tokens";
    cache_read: Dollars, "Dollars per million tokens read from the cache";
    cache_write: Dollars, "Dollars per million tokens written to the cache";
    max_output: Number, "The most tokens in one response";
    context_window: Number, "The most tokens in one request";
};

pub const SERVICE: Keys = keys! {
    preset: Text, "A built-in service, which gives every key that is left out here";
    hosts: TEXTS, "The hosts that the secret may go to, such as [\"api.crm.example\"]";
    secret: Text, "A reference: env:NAME, file:PATH, command:PROGRAM ARGS, session:NAME, vault:MOUNT/PATH#KEY or aws:SECRET_ID[#KEY]";
    env: TEXTS, "The sandbox's variables that hold the placeholder";
    credential: List(&Or(&Text, &Table(CREDENTIAL_FIELD))), "Where the credential travels, such as \"X-Api-Key: {}\", \"?key={}\" or \"/bot{}/\"";
    placeholder: Text, "One more placeholder, the same for every session";
    placeholder_shape: Text, "The look of placeholders, where {N} is N random characters";
    foreign_credentials: Choice(ALLOW_OR_DENY), "Whether a sandbox may send credentials of its own";
    require_placeholder: Flag, "Grants the operations only to requests that carry the placeholder";
    inspect: Choice(BODY_CHECKS), "Reads bodies for what starts one of GitHub's agents, or for a Slack token";
    issues: TEXTS, "The JSON fields in which responses carry a new token, such as \"/token\". The sandbox gets a placeholder";
    masks: TEXTS, "The JSON fields in which responses carry other secrets. They are masked";
    registry: Table(REGISTRY), "Makes it a container registry, and limits its repositories";
    postgres: Table(POSTGRES), "Makes it a PostgreSQL database, which Postern logs the sandbox in to. `secret` is the password";
    base_url: Text, "Where the gateway and /api/proxy send requests";
    base_url_env: Named(&Text), "Variables that point an SDK at the gateway, each with the path to add";
    call_headers: Named(&Text), "Headers that /api/proxy adds";
    errors: Choice(ERROR_SHAPES), "The form of error that the service's SDKs can show";
    provider: Text, "The service's id in the price table";
    oauth2: Table(OAUTH2), "Gets access tokens by OAuth 2. `secret` is the client's";
    github_app: Table(GITHUB_APP), "Exchanges `secret`, an App's private key, for installation tokens";
    aws: TEXT_OR_OFF, "Signs requests with Signature Version 4, under this signing name";
    workload_identity: Table(WORKLOAD_IDENTITY), "Exchanges `secret`, an identity token, for Anthropic's or OpenAI's access tokens";
    google: Flag, "Gets Google's access tokens with `secret`, a credentials file, or else with this machine's own";
    project: ID, "The id of the Google Cloud project that requests are held to, such as \"acme-prod\"";
    region: TEXTS, "The AWS region, such as \"us-east-1\", or the locations of Vertex AI";
    bucket: Text, "The name of the S3 bucket";
    prefixes: TEXTS, "The keys that a session may use, such as [\"sessions/{id}/\"]";
    kms_keys: TEXTS, "The ARNs of the KMS keys that uploads may name";
    endpoint: Text, "The URL of an S3 server other than Amazon's";
    operations: Named(&Or(&TEXTS, &Table(OPERATION))), "Named requests, such as getContact = \"GET /v3/contacts/{id}\"";
};

pub const CREDENTIAL_FIELD: Keys = keys! {
    field: Text, "The form or JSON field that holds the credential, such as \"token\" or \"/auth/key\"";
    operations: TEXTS, "The operations whose bodies have it";
};

pub const OAUTH2: Keys = keys! {
    grant: Text, "\"client_credentials\" (the default), \"refresh_token\" or \"token_exchange\"";
    token_url: Text, "The URL of the token endpoint";
    client_id: ID, "The client's id";
    scopes: TEXTS, "The scopes to ask for";
    audience: Text, "The audience to ask for";
    resource: Text, "The resource to ask for. A remote MCP server's URL is all that its login needs";
    account: Text, "Whose login is used, which may be a {var} of the session";
    issuer: Text, "The authorization server, whose endpoints `postern login` discovers";
    authorization_url: Text, "Where a browser logs in";
    device_url: Text, "Where a device code is asked for";
    redirect_url: Text, "Where on this machine the browser returns, if the client has a fixed one";
    subject_token: Text, "A reference to the token to exchange, such as \"session:user\"";
    subject_token_type: Text, "Its type, if it is not an access token";
};

const REGISTRY: Keys = keys! {
    repos: TEXTS, "The repositories that can be reached, such as [\"acme/*\"]";
    push: TEXTS, "Those of them that can be changed";
};

const POSTGRES: Keys = keys! {
    user: Text, "The role to log in as, which may hold a {var} of the session";
    database: Text, "The database to log in to, which may hold a {var} of the session";
    min_auth: Choice(POSTGRES_AUTH), "The weakest way in which the server may ask for the password";
    url_env: TEXTS, "The sandbox's variables that hold the database's URL, beside DATABASE_URL";
};

const WORKLOAD_IDENTITY: Keys = keys! {
    federation_rule_id: Text, "Anthropic's rule that the identity token matches";
    organization_id: Text, "The organization at Anthropic";
    workspace_id: Text, "The workspace at Anthropic, if the rule covers several";
    identity_provider_id: Text, "OpenAI's id of the identity token's issuer";
    service_account_id: Text, "The provider's service account to act as";
    subject_token_type: Text, "For OpenAI, the identity token's type, if it is not a JWT";
    token_url: Text, "The URL of the token endpoint, in place of the provider's";
};

const GITHUB_APP: Keys = keys! {
    app_id: ID, "The App's id or client id";
    installation_id: ID, "The installation's id, which may be a {var} of the session";
    permissions: Named(&Text), "Narrows the tokens, as in { contents = \"write\" }";
    api_url: Text, "The URL of the API, in place of https://api.github.com";
};

pub const OPERATION: Keys = keys! {
    request: TEXTS, "Methods and a path, such as \"POST /v1/chat/completions\"";
    meter: Choice(METERS), "The format of its usage, or \"unmetered\" if it costs what cannot be counted";
    output_limit: Flag, "Whether its host accepts the output limit that Postern adds when money is short";
    counts_tokens: Flag, "Its body is a prompt, in which a URL needs `url_input` in `provider_tools`";
    everyday: Flag, "Whether the bare name of the service grants it";
    mutations: TEXTS, "Makes it a GraphQL endpoint, on which only these mutations run";
    moves: Text, "The git ref that it moves, such as \"refs/heads/{branch}\", or \"*\"";
    issues: TEXTS, "In place of the service's `issues`";
    masks: TEXTS, "In place of the service's `masks`";
    any_repo: Flag, "It can reach repositories that its path does not name";
};

pub const PROFILE: Keys = keys! {
    extends: Text, "The profile that gives every key that is left out here";
    agents: TEXTS, "Agents whose URLs, service and variables it gets, such as \"claude\"";
    allow: TEXTS, "Rules that let a request through, with no secret";
    deny: TEXTS, "Rules that refuse a request, whatever else allows it";
    tunnel: TEXTS, "Hosts and ports that are relayed unread";
    services: TEXTS, "Services, or globs of service.operation";
    models: TEXTS, "Globs of the models that may be called";
    provider_tools: TEXTS, "Globs of the tools that a model provider may run on the network";
    mcp_tools: TEXTS, "Globs of the MCP tools that may be called";
    git: Table(GIT), "Limits on repositories and pushes";
    grantable: Table(GRANTABLE), "The most that the API may grant to one session";
    ask: Table(ASK), "The most that a person may approve for one session";
    ask_timeout: TEXT_OR_OFF, "How long a request waits for that person";
    foreign_credentials: Choice(ALLOW_OR_DENY), "In place of each service's key of that name";
    budget_usd: Dollars, "Each session's budget, unless the API sets one";
    max_budget_usd: Dollars, "The most that the API may set";
    requests_per_second: Number, "Each session's rate limit, on each node";
    max_connections: Number, "Each session's open connections, on each node";
    max_memory: Text, "What each session can make a node hold, such as \"256 MiB\"";
    idle_timeout: TEXT_OR_OFF, "How long a session may go unused";
    max_lifetime: TEXT_OR_OFF, "How long a session may live";
    sources: TEXTS, "Ranges in which each address gets a session on first sight";
    capture: Flag, "Whether its sessions' requests and responses are kept";
    mode: Choice(MODES), "\"observe\" forwards and marks what no rule allows";
};

const GIT: Keys = keys! {
    repos: TEXTS, "Repositories, such as \"acme/*\"";
    push: TEXTS, "The refs that may be moved, such as \"refs/heads/agent/**\"";
};

const ASK: Keys = keys! {
    allow: TEXTS, "Rules, as in the profile's `allow`";
    services: TEXTS, "Services, or globs of service.operation";
    repos: TEXTS, "Repositories. With this, an absent `git.repos` means none";
    push: TEXTS, "Refs, beyond `git.push`";
    mcp_tools: TEXTS, "Globs of MCP tools, beyond the profile's `mcp_tools`";
    tunnel: TEXTS, "Connections that may be relayed unread, as in the profile's `tunnel`";
    budget: Flag, "Whether a session that runs out of budget asks for more";
};

/// The keys of [`ASK`] without its last three.
const GRANTABLE: Keys = ASK.split_at(ASK.len() - 3).0;

pub const TEST: Keys = keys! {
    profile: Text, "The profile to evaluate it under, if not `default`";
    request: Text, "A method and a URL, such as \"GET https://example.com/\"";
    expect: Choice(EXPECTATIONS), "allow, deny, observe or tunnel";
    service: Text, "The service whose placeholder the request carries";
    model: Text, "The model that it calls";
    provider_tools: TEXTS, "The provider's tools that it asks for";
    mcp_tools: TEXTS, "The MCP tools that it calls";
    refs: TEXTS, "The git refs that it moves";
    mutations: TEXTS, "The GraphQL mutations that it runs";
    vars: Named(&Text), "The session's vars. Its id is `test`";
    grants: TEXTS, "The session's grants, such as \"allow=example.com\" or \"repo=acme/app\"";
};

/// Where a key belongs that stands in the wrong table.
pub fn home_of(name: &str) -> Option<String> {
    let has = |keys: Keys| keys.iter().any(|key| key.name == name);
    if has(TOP) {
        return Some(format!("`{name}` belongs at the top of the main file, above every [table]"));
    }
    let home =
        TOP.iter().rev().filter(|key| key.name != "run").chain(TOP).find_map(|key| {
            match key.kind {
                Table(keys) if has(keys) => Some(key.name.to_owned()),
                Named(&Table(keys)) if has(keys) => Some(format!("{}.NAME", key.name)),
                _ => None,
            }
        });
    home.map(|table| format!("`{name}` belongs under [{table}]"))
}

/// The JSON Schema of a config file, for editors.
pub fn schema() -> Value {
    let mut schema = schema_of(&Table(TOP));
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "Postern config".into();
    schema
}

fn schema_of(kind: &ValueKind) -> Value {
    match kind {
        Text => json!({ "type": "string" }),
        Flag => json!({ "type": "boolean" }),
        Number => json!({ "type": "integer", "minimum": 1 }),
        Dollars => json!({ "type": ["number", "string"], "minimum": 0 }),
        Choice(choices) => json!({ "enum": choices }),
        List(item) => {
            json!({ "anyOf": [{ "type": "array", "items": schema_of(item) }, schema_of(item)] })
        }
        Named(value) => json!({ "type": "object", "additionalProperties": schema_of(value) }),
        Or(one, other) => json!({ "anyOf": [schema_of(one), schema_of(other)] }),
        Table(keys) => {
            let described = keys.iter().map(|key| {
                let mut schema = schema_of(&key.kind);
                schema["description"] = key.about.into();
                (key.name.to_owned(), schema)
            });
            let properties: Map<String, Value> = described.collect();
            json!({ "type": "object", "properties": properties, "additionalProperties": false })
        }
    }
}
