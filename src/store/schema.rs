//! The format of the store, and the steps from each format to the next.

use anyhow::{Result, ensure};

use super::sql::{Database, Row, Statement, Step, only, values};

/// The first script creates a store at `FIRST_FORMAT`, and each later one raises the format by one.
/// A script that has been released never changes what it creates.
///
/// The last release goes on writing during an upgrade. So a script should only add, and be quick.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
];
const FIRST_FORMAT: usize = 2;
pub const FORMAT: usize = FIRST_FORMAT + MIGRATIONS.len() - 1;
/// The oldest format whose Postern may still use a store at `FORMAT`. Raise it if that one would
/// misread a row, or drop a field when it rewrites a record.
pub const OLDEST_WRITER: usize = 3;

/// The one row of the table `postern`: the last numbers that were given out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sequences {
    /// Of a change to a session's record.
    pub version: u64,
    /// Of a ledger entry.
    pub seq: u64,
    pub event: u64,
}

impl Sequences {
    pub fn select() -> Statement {
        Statement::new("SELECT format, oldest_writer, version, seq, event FROM postern", values![])
    }

    /// Fails once a newer Postern has migrated the store past what this one may use.
    pub fn read(rows: Vec<Row>) -> Result<Self> {
        let mut row = only(rows)?;
        let format = released_format(&mut row)?;
        ensure!(
            row.count()? <= FORMAT as u64,
            "the store has format {format}, from a newer Postern, and this one knows formats up to \
             {FORMAT}: upgrade Postern"
        );
        Ok(Self { version: row.count()?, seq: row.count()?, event: row.count()? })
    }

    pub fn update(self) -> Statement {
        Statement::new(
            "UPDATE postern SET version = $1, seq = $2, event = $3",
            values![self.version, self.seq, self.event],
        )
    }
}

/// Each step is one transaction under the write lock, so nodes may start together.
pub fn migrate(database: &mut dyn Database) -> Result<()> {
    let plain = |sql: &str| Statement::new(sql.to_owned(), values![]);
    loop {
        let opening = [
            "CREATE TABLE IF NOT EXISTS postern
                (format BIGINT NOT NULL, version BIGINT NOT NULL, seq BIGINT NOT NULL)",
            "INSERT INTO postern (format, version, seq)
                SELECT 0, 0, 0 WHERE NOT EXISTS (SELECT 1 FROM postern)",
            "SELECT format FROM postern",
        ];
        let found = database.run(Step::Begin, &opening.map(plain))?.pop().unwrap_or_default();
        let next = (released_format(&mut only(found)?)? + 1).max(FIRST_FORMAT);
        let Some(script) = MIGRATIONS.get(next - FIRST_FORMAT) else {
            let found = database.run(Step::Commit, &[Sequences::select()])?.pop();
            return Sequences::read(found.unwrap_or_default()).map(drop);
        };
        let set_format = match next {
            FORMAT => {
                format!("UPDATE postern SET format = {next}, oldest_writer = {OLDEST_WRITER}")
            }
            _ => format!("UPDATE postern SET format = {next}"),
        };
        let steps = script.split_terminator(";\n").chain([set_format.as_str()]);
        database.run(Step::Commit, &steps.map(plain).collect::<Vec<_>>())?;
    }
}

fn released_format(row: &mut Row) -> Result<usize> {
    let format = usize::try_from(row.count()?)?;
    ensure!(
        format != 1,
        "the store has format 1, which only builds from before the first release wrote, and this \
         Postern cannot migrate it: start with an empty store"
    );
    Ok(format)
}
