//! The database and the blobs as one tar, taken at one moment while the service runs.
//!
//! | Entry | Holds |
//! | --- | --- |
//! | `backup.json` | The format's version, and the number of the last migration |
//! | `tables/NAME` | A table as `COPY` writes it, after those that it refers to |
//! | `blobs/KEY` | A blob |
//! | `sha256.json` | The hash of each of those, last, so that a damaged or shortened file is refused |
//!
//! Its functions block.

use std::{
    collections::BTreeMap,
    io::{Read, Seek, Write},
};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use sqlx::{AssertSqlSafe, PgConnection};
use tokio::runtime::Handle;

use super::{MIGRATIONS, Store, TABLES, drafts::BACKUP_LOCK, unmigrated};
use crate::domain::{Code, Digest, Error, Result, ensure, fail};

/// The transaction stays open while the blobs are copied.
const PATIENT: &str = "SET idle_in_transaction_session_timeout = 0";
const FORMAT: u32 = 1;
const ABOUT: &str = "backup.json";
const HASHES: &str = "sha256.json";

#[derive(Serialize, Deserialize)]
struct About {
    format: u32,
    migration: i64,
}

type Hashes = BTreeMap<String, Digest>;

fn newest_migration() -> i64 {
    MIGRATIONS.iter().map(|migration| migration.version).max().unwrap_or(0)
}

/// 0 for a database that Forebear has never used.
async fn migration_of(connection: &mut PgConnection) -> Result<i64> {
    if !sqlx::query_scalar::<_, bool>("SELECT to_regclass('_sqlx_migrations') IS NOT NULL")
        .fetch_one(&mut *connection)
        .await?
    {
        return Ok(0);
    }
    Ok(sqlx::query_scalar("SELECT coalesce(max(version), 0) FROM _sqlx_migrations").fetch_one(connection).await?)
}

async fn append(
    archive: &mut tar::Builder<impl Write + Seek>,
    name: &str,
    chunks: impl Stream<Item = Result<Bytes>>,
) -> Result<Digest> {
    let (mut header, mut hasher, mut chunks) = (tar::Header::new_gnu(), Sha256::new(), std::pin::pin!(chunks));
    header.set_mode(0o600);
    let mut entry = archive.append_writer(&mut header, name)?;
    while let Some(chunk) = chunks.try_next().await? {
        hasher.update(&chunk);
        entry.write_all(&chunk)?;
    }
    entry.finish()?;
    Ok(hasher.into())
}

fn json(value: &impl Serialize) -> impl Stream<Item = Result<Bytes>> {
    futures::stream::iter([serde_json::to_vec(value).map(Bytes::from).map_err(Error::from)])
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Code::BadUpload.because(format!("the file is not a whole Forebear backup ({cause})"))
}

impl Store {
    /// Gives the keys of any blobs that the storage has lost or altered.
    pub fn back_up(&self, file: impl Write + Seek, runtime: &Handle) -> Result<Vec<String>> {
        runtime.block_on(async {
            let (mut archive, mut connection) = (tar::Builder::new(file), self.pool.acquire().await?.detach());
            let migration = migration_of(&mut connection).await?;
            ensure!(
                migration == newest_migration(),
                InvalidSettings,
                "the database is empty or belongs to another version of Forebear; back it up with the version that serves it"
            );
            sqlx::query("SELECT pg_advisory_lock($1)").bind(BACKUP_LOCK).execute(&mut connection).await?;
            sqlx::query(PATIENT).execute(&mut connection).await?;
            sqlx::query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").execute(&mut connection).await?;
            append(&mut archive, ABOUT, json(&About { format: FORMAT, migration })).await?;
            let (mut hashes, mut lost) = (Hashes::new(), Vec::new());
            for table in TABLES {
                // Drafts and released blobs are not copied.
                let only = if table == "blobs" { "WHERE delete_at IS NULL" } else { "" };
                let (name, sql) = (format!("tables/{table}"), format!("COPY (SELECT * FROM {table} {only}) TO STDOUT"));
                let hash = append(&mut archive, &name, connection.copy_out_raw(&sql).await?.err_into()).await?;
                hashes.insert(name, hash);
            }
            let sql = "SELECT key, sha256 FROM blobs WHERE delete_at IS NULL ORDER BY key";
            for (key, known) in sqlx::query_as::<_, (String, Option<String>)>(sql).fetch_all(&mut connection).await? {
                let (name, chunks) = (format!("blobs/{key}"), self.blobs.read(&key).await);
                if chunks.as_ref().is_err_and(|error| error.code == Code::MissingFile) {
                    lost.push(key);
                    continue;
                }
                let hash = append(&mut archive, &name, chunks?).await?;
                lost.extend(known.is_some_and(|known| known != hash.to_string()).then_some(key));
                hashes.insert(name, hash);
            }
            append(&mut archive, HASHES, json(&hashes)).await?;
            archive.into_inner()?.flush()?;
            Ok(lost)
        })
    }

    /// Into a database that holds nothing. It is brought to the backup's version, filled, and then migrated as any other.
    pub fn restore(&self, mut file: impl Read + Seek, runtime: &Handle) -> Result<()> {
        let migration = verify(&mut file)?;
        let mut transaction = runtime.block_on(async {
            let mut connection = self.pool.acquire().await?;
            let sql = "SELECT EXISTS (SELECT FROM projects)";
            let found = migration_of(&mut connection).await?;
            if found > migration || (found > 0 && sqlx::query_scalar(sql).fetch_one(&mut *connection).await?) {
                fail!(InUse, "this database has been used; restore into a new data folder or a new database");
            }
            MIGRATIONS.run_to(migration, &self.pool).await.map_err(unmigrated)?;
            let mut transaction = self.pool.begin().await?;
            sqlx::query(PATIENT).execute(&mut *transaction).await?;
            Ok::<_, Error>(transaction)
        })?;
        file.rewind()?;
        for entry in tar::Archive::new(file).entries()? {
            let mut entry = entry?;
            match String::from_utf8_lossy(&entry.path_bytes()).into_owned().split_once('/') {
                Some(("blobs", key)) => drop(self.blobs.put_stream(key, &mut entry, runtime)?),
                Some(("tables", table)) => runtime.block_on(fill(&mut transaction, table, &mut entry))?,
                _ => {}
            }
        }
        runtime.block_on(async {
            transaction.commit().await?;
            self.migrate().await
        })
    }
}

/// Reads the whole file before anything is written, and gives its migration.
fn verify(file: impl Read) -> Result<i64> {
    let (mut about, mut stated, mut found) = (None::<About>, None::<Hashes>, Hashes::new());
    for entry in tar::Archive::new(file).entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        match String::from_utf8_lossy(&entry.path_bytes()).into_owned().as_str() {
            ABOUT => about = serde_json::from_reader(entry).map_err(damaged)?,
            HASHES => stated = serde_json::from_reader(entry).map_err(damaged)?,
            name => {
                let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
                while let count @ 1.. = entry.read(&mut buffer).map_err(damaged)? {
                    hasher.update(&buffer[..count]);
                }
                found.insert(name.into(), hasher.into());
            }
        }
    }
    let About { format, migration } = about.ok_or_else(|| damaged(format!("it has no {ABOUT}")))?;
    ensure!(
        format == FORMAT && migration <= newest_migration(),
        UnsupportedFormat,
        "a newer Forebear made this backup; upgrade to restore it"
    );
    (stated == Some(found)).then_some(migration).ok_or_else(|| damaged("it is cut short, or its hashes do not hold"))
}

async fn fill(connection: &mut PgConnection, table: &str, rows: &mut impl Read) -> Result<()> {
    if !table.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_') {
        return Err(damaged("it names an impossible table"));
    }
    // The rows that triggers would add are in the backup already.
    let triggers = |switch: &str| sqlx::query(AssertSqlSafe(format!("ALTER TABLE {table} {switch} TRIGGER USER")));
    triggers("DISABLE").execute(&mut *connection).await?;
    let (mut copy, mut buffer) = (connection.copy_in_raw(&format!("COPY {table} FROM STDIN")).await?, vec![0; 1 << 16]);
    while let count @ 1.. = rows.read(&mut buffer)? {
        copy.send(&buffer[..count]).await?;
    }
    copy.finish().await?;
    triggers("ENABLE").execute(connection).await?;
    Ok(())
}
