//! Where the tensors of a `torch.save` file lie, in the zip format or the one before it.

use std::{
    collections::HashMap,
    io::{BufReader, Read, Seek},
    ops::Range,
    sync::Arc,
};

use super::{
    Element, MAX_TENSORS, Stored,
    pickle::{Id, Object, Pickle},
};
use crate::{
    checkpoint::SourceFile,
    domain::{Code, Error, Result, ensure, fail},
};

/// A state dict may stand inside a trainer's dict, as `state_dict` or `module`.
const MAX_NESTING: usize = 3;
const MAX_NAME: usize = 512;

/// A tensor as the pickle describes it.
struct View<'a> {
    storage: &'a str,
    /// The size of the storage's own values, in which the old format counts it.
    storage_unit: usize,
    element: Element,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// The bytes of each storage, by its key.
type Storages = HashMap<String, Range<u64>>;

pub fn read(file: &Arc<SourceFile>) -> Result<Vec<Stored>> {
    let about = |error: Error| error.about(&file.name);
    let mut reader = file.reader();
    let (pickle, zipped) = if file.read(0, file.size().min(2) as usize)? == b"PK" {
        read_zip(&mut reader).map(|(pickle, storages)| (pickle, Some(storages))).map_err(about)?
    } else {
        (read_old_start(&mut reader).map_err(about)?, None)
    };
    let (mut views, mut room) = (Vec::new(), MAX_TENSORS);
    gather(&pickle, pickle.root, "", MAX_NESTING, &mut room, &mut views).map_err(about)?;
    let storages = zipped.map_or_else(|| old_storages(&mut reader, &views, file.size()), Ok).map_err(about)?;
    let place = |(name, view): (String, View<'_>)| {
        let Some(bytes) = storages.get(view.storage) else {
            fail!(BadCheckpoint, "{} lacks the data of tensor {name}", file.name)
        };
        let start = bytes.start.saturating_add(view.offset.saturating_mul(view.element.unit().1) as u64);
        Stored::new(&name, file, start..bytes.end.min(file.size()), view.element, view.shape, Some(view.strides))
    };
    views.into_iter().map(place).collect()
}

fn read_zip(reader: impl Read + Seek) -> Result<(Pickle, Storages)> {
    let damaged = |error| Code::BadCheckpoint.because(format!("it is truncated or damaged ({error}); fetch it again"));
    let mut archive = zip::ZipArchive::new(reader).map_err(damaged)?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(damaged)?;
        let path = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = path.split_once('/').map_or("", |(_, name)| name);
        if name == "data.pkl" && pickle.is_none() {
            pickle = Some(Pickle::read(BufReader::new(entry))?);
        } else if name == "byteorder" {
            ensure!(entry.read_exact(&mut [0; 6]).is_ok(), UnsupportedFormat, "it is big-endian");
        } else if let (Some(key), Some(start)) = (name.strip_prefix("data/"), entry.data_start()) {
            ensure!(
                entry.compression() == zip::CompressionMethod::Stored,
                UnsupportedFormat,
                "its tensors were compressed after it was saved; load it and save it again"
            );
            storages.insert(key.into(), start..start.saturating_add(entry.size()));
        }
    }
    Ok((pickle.ok_or_else(|| Code::BadCheckpoint.because("it is a zip with no data.pkl"))?, storages))
}

/// The old format is five pickles and then the storages. The fourth is the state dict.
fn read_old_start(reader: &mut impl std::io::BufRead) -> Result<Pickle> {
    /// The low eight bytes of the number that opens the file.
    const MAGIC: i64 = 0xa86a_20f9_469c_fc6c_u64 as i64;
    let first = Pickle::read(&mut *reader)?;
    ensure!(*first.get(first.root) == Object::Number(MAGIC), BadCheckpoint, "it was not written by torch.save");
    Pickle::read(&mut *reader).and_then(|_version| Pickle::read(&mut *reader)).and_then(|_system| Pickle::read(reader))
}

/// Each storage is its count of values and then the values, in the order of the fifth pickle.
fn old_storages(
    reader: &mut (impl std::io::BufRead + Seek),
    views: &[(String, View<'_>)],
    size: u64,
) -> Result<Storages> {
    let units: HashMap<_, _> = views.iter().map(|(_, view)| (view.storage, view.storage_unit as u64)).collect();
    let (keys, mut storages) = (Pickle::read(&mut *reader)?, Storages::new());
    let mut at = reader.stream_position()?;
    for key in keys.list(keys.root).unwrap_or_default().iter().filter_map(|&key| keys.text(key)) {
        let Some(unit) = units.get(key) else {
            fail!(UnsupportedFormat, "it holds more than a state dict, in the format from before zip; save it again")
        };
        ensure!(at.saturating_add(8) <= size, BadCheckpoint, "it is truncated; fetch it again");
        let mut count = [0; 8];
        reader.seek(std::io::SeekFrom::Start(at)).and_then(|_| reader.read_exact(&mut count))?;
        let end = (at + 8).saturating_add(u64::from_le_bytes(count).saturating_mul(*unit));
        storages.insert(key.into(), at + 8..end);
        at = end;
    }
    Ok(storages)
}

/// Finds the tensors of a dict and of those inside it. `room` is how many entries may still be looked at.
fn gather<'a>(
    pickle: &'a Pickle,
    dict: Id,
    prefix: &str,
    nesting: usize,
    room: &mut usize,
    views: &mut Vec<(String, View<'a>)>,
) -> Result<()> {
    let Object::Dict(entries) = pickle.get(dict) else { return Ok(()) };
    for &[key, value] in entries.as_chunks().0 {
        let key = pickle.text(key);
        ensure!(
            *room > 0 && prefix.len() + key.map_or(0, str::len) <= MAX_NAME,
            TooLarge,
            "its pickle has over {MAX_TENSORS} entries, or a name of over {MAX_NAME} bytes"
        );
        *room -= 1;
        match (key, view(pickle, value, MAX_NESTING)) {
            (Some(key), Some(view)) => views.push((format!("{prefix}{key}"), view)),
            (Some(key), None) if nesting > 0 => {
                gather(pickle, value, &format!("{prefix}{key}."), nesting - 1, room, views)?
            }
            _ => {}
        }
    }
    Ok(())
}

fn view(pickle: &Pickle, id: Id, wrappers: usize) -> Option<View<'_>> {
    let &Object::Call(function, arguments) = pickle.get(id) else { return None };
    let (mut function, mut arguments) = (pickle.text(function)?, pickle.list(arguments)?);
    if let ("_rebuild_from_type_v2", &[inner, _, inner_arguments, ..]) = (function, arguments) {
        (function, arguments) = (pickle.text(inner)?, pickle.list(inner_arguments)?);
    }
    if function.starts_with("_rebuild_parameter") {
        return view(pickle, *arguments.first()?, wrappers.checked_sub(1)?);
    }
    let &[storage, offset, shape, strides, ..] = arguments else { return None };
    let &Object::Persistent(storage) = pickle.get(storage) else { return None };
    let &[_, kind, key, ..] = pickle.list(storage)? else { return None };
    let (stored, storage_unit) = element(pickle.text(kind)?);
    let element = if function == "_rebuild_tensor_v3" { element(pickle.text(*arguments.get(6)?)?).0 } else { stored };
    let counts = |list| -> Option<Vec<usize>> {
        pickle.list(list).filter(|items| items.len() <= 8)?.iter().map(|&item| pickle.count(item)).collect()
    };
    let (shape, strides) = counts(shape).zip(counts(strides)).filter(|(a, b)| a.len() == b.len())?;
    Some(View { storage: pickle.text(key)?, storage_unit, element, offset: pickle.count(offset)?, shape, strides })
}

/// What a storage class or a dtype holds, and the bytes of a value.
fn element(name: &str) -> (Element, usize) {
    let element = match name {
        "DoubleStorage" => Element::F64,
        "FloatStorage" => Element::F32,
        "HalfStorage" => Element::F16,
        "BFloat16Storage" => Element::Bf16,
        "float8_e4m3fn" => Element::F8E4M3,
        "float8_e5m2" => Element::F8E5M2,
        "CharStorage" => Element::I8,
        "ByteStorage" | "UntypedStorage" | "BoolStorage" => Element::U8,
        "IntStorage" | "uint32" => Element::Word,
        "LongStorage" => Element::I64,
        "ShortStorage" => return (Element::Other("int16".into()), 2),
        other => return (Element::Other(other.chars().take(40).collect()), 8),
    };
    let size = element.unit().1;
    (element, size)
}
