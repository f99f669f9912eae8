//! The header of a GGUF file: its metadata and where its tensors lie.
//!
//! candle's reader fails on a whole file for one tensor type that it lacks, and bounds neither its
//! time nor its memory.

use std::{
    collections::BTreeMap,
    io::{BufReader, Read},
    sync::Arc,
};

use serde_json::Value;

use super::{Stored, blocks};
use crate::{
    checkpoint::{SourceFile, source_file::Reader},
    domain::{Code, Result, ensure, fail},
};

/// Real headers, which hold the tokenizer, reach 13 MB and 900,000 values.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_VALUES: u64 = 1 << 21;
const MAX_KEYS: u64 = 1 << 16;

pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    /// Null if the key is absent.
    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    /// The entries whose keys start so, less that start.
    pub fn under<'a>(&'a self, start: &'a str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(start)?, value)))
    }

    pub(super) fn check_parts(&self, found: usize) -> Result<()> {
        let needed = self.get("split.count").as_u64().unwrap_or(1).max(1);
        ensure!(
            needed == found as u64,
            MissingFile,
            "the GGUF is split into {needed} files, but {found} came; keep the names that llama-gguf-split gave them"
        );
        Ok(())
    }
}

struct Header<'a> {
    name: &'a str,
    reader: BufReader<Reader<'a>>,
    size: u64,
    at: u64,
    values: u64,
}

impl Header<'_> {
    fn take(&mut self, length: u64) -> Result<()> {
        self.at = self.at.saturating_add(length);
        ensure!(
            self.at <= MAX_HEADER_BYTES,
            TooLarge,
            "{} claims a header of over {} MiB",
            self.name,
            MAX_HEADER_BYTES >> 20
        );
        ensure!(self.at <= self.size, BadCheckpoint, "{} is truncated inside its header; fetch it again", self.name);
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.take(N as u64)?;
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// The length of a list, each of whose items counts as `weight` values.
    fn count(&mut self, weight: u64) -> Result<u64> {
        let count = self.u64()?;
        self.values = self.values.saturating_add(count.saturating_mul(weight));
        ensure!(self.values <= MAX_VALUES, TooLarge, "{} claims a header with a list of {count} entries", self.name);
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.take(length)?;
        let mut bytes = vec![0; length as usize];
        self.reader.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    fn value(&mut self, kind: u32, in_list: bool) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 if !in_list => {
                let kind = self.u32()?;
                (0..self.count(1)?).map(|_| self.value(kind, true)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => fail!(BadCheckpoint, "{} has a damaged header: a value of type {kind}", self.name),
        })
    }
}

pub fn read(file: &Arc<SourceFile>) -> Result<(Metadata, Vec<Stored>)> {
    let (name, size) = (&file.name, file.size());
    let mut header = Header { name, reader: file.reader(), size, at: 0, values: 0 };
    ensure!(header.bytes()? == *b"GGUF", BadCheckpoint, "{name} is not a GGUF file");
    let version = header.u32()?;
    ensure!(
        matches!(version, 2 | 3),
        UnsupportedFormat,
        "{name} is GGUF version {version}, or big-endian; little-endian versions 2 and 3 are supported"
    );
    let (tensors, keys) = (header.count(MAX_VALUES / MAX_KEYS)?, header.count(MAX_VALUES / MAX_KEYS)?);
    let entries = (0..keys).map(|_| {
        let (key, kind) = (header.text()?, header.u32()?);
        Ok((key, header.value(kind, false)?))
    });
    let metadata = Metadata(entries.collect::<Result<_>>()?);
    let placed = (0..tensors).map(|_| {
        let (tensor, dimensions) = (header.text()?, header.u32()?);
        ensure!(dimensions <= 4, BadCheckpoint, "tensor {tensor} in {name} claims {dimensions} dimensions");
        let mut shape = (0..dimensions).map(|_| Ok(header.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok((tensor, shape, blocks::element(header.u32()?), header.u64()?))
    });
    let placed = placed.collect::<Result<Vec<_>>>()?;
    let start = header
        .at
        .checked_next_multiple_of(metadata.get("general.alignment").as_u64().unwrap_or(32))
        .ok_or_else(|| Code::BadCheckpoint.because(format!("{name} has an impossible alignment")))?;
    let tensors = placed.into_iter().map(|(tensor, shape, element, offset)| {
        Stored::new(&tensor, file, start.saturating_add(offset)..size, element, shape, None)
    });
    Ok((metadata, tensors.collect::<Result<_>>()?))
}
