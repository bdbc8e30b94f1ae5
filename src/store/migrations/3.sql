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
