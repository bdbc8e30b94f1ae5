-- The oldest format whose Postern may still use this store.
ALTER TABLE postern ADD COLUMN oldest_writer BIGINT NOT NULL DEFAULT 3;

-- The id of the last event.
ALTER TABLE postern ADD COLUMN event BIGINT NOT NULL DEFAULT 0;

-- Ids have no gaps, and only the oldest are ever deleted. The body is the event as the API gives it.
CREATE TABLE events (
    id BIGINT PRIMARY KEY,
    time BIGINT NOT NULL,
    type TEXT NOT NULL,
    session TEXT,
    pool TEXT,
    body TEXT NOT NULL
);
CREATE INDEX events_by_session ON events (session, id) WHERE session IS NOT NULL;
CREATE INDEX events_by_pool ON events (pool, id) WHERE pool IS NOT NULL;

-- The named tokens of the admin API. The digest is the SHA-256 of the token.
CREATE TABLE tokens (
    name TEXT PRIMARY KEY,
    pool TEXT,
    expires BIGINT NOT NULL,
    digest TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX tokens_by_pool ON tokens (pool, name) WHERE pool IS NOT NULL;
CREATE INDEX ledger_by_pool ON ledger (pool, seq) WHERE pool IS NOT NULL;

-- The digest of the config that a node last put in force.
ALTER TABLE postern ADD COLUMN policy TEXT;

-- Which of 50, 80 and 100% of a budget have had their event, as bits. A session's budget may be
-- its profile's, so the one that they refer to is kept too: -1 for none.
ALTER TABLE usage ADD COLUMN thresholds BIGINT NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN budget BIGINT NOT NULL DEFAULT -1;
ALTER TABLE pools ADD COLUMN thresholds BIGINT NOT NULL DEFAULT 0;

-- The hosts whose refusal has had its event, as a JSON list.
CREATE TABLE refused_hosts (
    session TEXT PRIMARY KEY,
    hosts TEXT NOT NULL
);

-- The value that a label had up to a ledger entry, where a session was resumed with another.
CREATE TABLE past_labels (
    session TEXT NOT NULL,
    name TEXT NOT NULL,
    last_seq BIGINT NOT NULL,
    value TEXT,
    PRIMARY KEY (session, name, last_seq)
);

-- How far each webhook has come, and the node that delivers to it.
CREATE TABLE webhooks (
    name TEXT PRIMARY KEY,
    node TEXT,
    renewals BIGINT NOT NULL,
    delivered BIGINT NOT NULL,
    failures BIGINT NOT NULL,
    skipped BIGINT NOT NULL
);

-- The record is the approval as it was opened, and seq is the version of its session then.
CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    seq BIGINT NOT NULL,
    session TEXT NOT NULL,
    pool TEXT,
    state TEXT NOT NULL,
    changed BIGINT NOT NULL,
    record TEXT NOT NULL,
    decision TEXT
);
CREATE INDEX approvals_by_seq ON approvals (seq);
CREATE INDEX approvals_by_state ON approvals (state, seq);
CREATE INDEX approvals_by_session ON approvals (session, seq);
CREATE INDEX approvals_by_pool ON approvals (pool, seq) WHERE pool IS NOT NULL;
CREATE INDEX approvals_by_change ON approvals (changed);

-- The logins of services, named SERVICE/ACCOUNT. The tokens in a record are encrypted.
CREATE TABLE logins (
    name TEXT PRIMARY KEY,
    record TEXT NOT NULL
);
