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
