-- The ledger's entries up to this one are in ledger_sums.
ALTER TABLE postern ADD COLUMN summed_seq BIGINT NOT NULL DEFAULT 0;

-- The time of the oldest entry that was ever summed.
ALTER TABLE postern ADD COLUMN summed_since BIGINT NOT NULL DEFAULT 9223372036854775807;

-- Each UTC day's entries, summed once for each grouping: total, session, and label:KEY for each
-- label. The digest stands for the five columns after it, which can be too long for an index.
CREATE TABLE ledger_sums (
    name TEXT NOT NULL,
    day BIGINT NOT NULL,
    digest TEXT NOT NULL,
    value TEXT,
    profile TEXT NOT NULL,
    pool TEXT,
    service TEXT NOT NULL,
    model TEXT NOT NULL,
    calls BIGINT NOT NULL,
    estimated BIGINT NOT NULL,
    input BIGINT NOT NULL,
    cache_read BIGINT NOT NULL,
    cache_write BIGINT NOT NULL,
    output BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    PRIMARY KEY (name, day, digest)
);
CREATE INDEX ledger_sums_by_day ON ledger_sums (day);
