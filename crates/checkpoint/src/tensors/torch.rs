//! What `torch.save` writes: a zip archive of a pickle and its storages or, before PyTorch 1.6, those end to end.

use std::collections::HashMap;
use std::io::{BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use super::stored::{Element, Stored};
use super::{Named, Tensor, WeightFile};
use crate::Error;

/// The name of the tensor in a file that holds nothing else.
pub(super) const BARE_TENSOR: &str = "";
const MAX_AXES: usize = 8;

const TENSOR_MAKERS: [&str; 2] = ["torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor"];
const PARAMETER_MAKERS: [&str; 2] = ["torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"];
/// Its name, and the size and type of a value.
type Storage = (&'static str, u64, Option<Element>);
const STORAGES: [Storage; 10] = [
    ("torch.BFloat16Storage", 2, Some(Element::Bf16)),
    ("torch.HalfStorage", 2, Some(Element::F16)),
    ("torch.FloatStorage", 4, Some(Element::F32)),
    ("torch.DoubleStorage", 8, None),
    ("torch.LongStorage", 8, None),
    ("torch.IntStorage", 4, None),
    ("torch.ShortStorage", 2, None),
    ("torch.CharStorage", 1, None),
    ("torch.ByteStorage", 1, None),
    ("torch.BoolStorage", 1, None),
];

/// Where each storage starts, and its bytes.
type Places = HashMap<String, (u64, u64)>;

fn allow(global: &str) -> Result<(), String> {
    let mut allowed = STORAGES
        .iter()
        .map(|storage| storage.0)
        .chain(TENSOR_MAKERS)
        .chain(PARAMETER_MAKERS)
        .chain(["collections.OrderedDict"]);
    match allowed.any(|name| name == global) {
        true => Ok(()),
        false => Err(format!(
            "its pickle asks for `{}`, and only plain tensors are read; save the model as safetensors",
            global.escape_debug()
        )),
    }
}

const MAX_NAME_BYTES: usize = 1024;

pub(super) fn read(path: PathBuf) -> Result<Named, Error> {
    let file = WeightFile::open(path)?;
    let (pickle, places) = match &file.bytes(0, 2)?[..] {
        b"PK" => open_zip(&file)?,
        [0x80, _] => open_legacy(&file)?,
        _ => return Err(file.error("not a PyTorch file")),
    };
    let tensor = |id| tensor(&file, &pickle, &places, id);
    if let Some(bare) = tensor(pickle.root) {
        return Ok([(BARE_TENSOR.to_owned(), bare)].into());
    }
    let entries = pickle.items(pickle.root).unwrap_or_default().as_chunks().0;
    let name_of = |id| pickle.text(id).filter(|name| name.len() <= MAX_NAME_BYTES);
    Ok(entries.iter().filter_map(|&[name, value]| Some((name_of(name)?.to_owned(), tensor(value)?))).collect())
}

fn open_zip(file: &WeightFile) -> Result<(Pickle, Places), Error> {
    let damaged = |error| file.error(format!("damaged or cut off ({error}); delete it and fetch it again"));
    let mut archive = ZipArchive::new(BufReader::new(&file.file)).map_err(damaged)?;
    let mut places = Places::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(damaged)?;
        let start = entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored);
        let start = start.ok_or_else(|| file.error("it was compressed after PyTorch wrote it; save it again"))?;
        file.check_holds(start, entry.size())?;
        // All lie in one folder, of any name.
        let name = String::from_utf8_lossy(entry.name_raw());
        let name = name.split_once('/').map_or("", |(_, name)| name);
        places.insert(name.trim_start_matches("data/").to_owned(), (start, entry.size()));
    }
    if places.get("byteorder").is_some_and(|&(start, _)| file.bytes(start, 3).is_ok_and(|order| order == b"big")) {
        return Err(file.error("it is big-endian; save it again on a little-endian machine"));
    }
    let &(start, _) = places.get("data.pkl").ok_or_else(|| file.error("a zip archive, but not one from PyTorch"))?;
    let mut input = archive.into_inner();
    input.seek(SeekFrom::Start(start)).map_err(Error::io(&file.path))?;
    Ok((Pickle::read(input, allow).map_err(|problem| file.error(problem))?, places))
}

fn open_legacy(file: &WeightFile) -> Result<(Pickle, Places), Error> {
    let mut input = BufReader::new(&file.file);
    let mut next = || Pickle::read(&mut input, allow).map_err(|problem| file.error(problem));
    let [_magic, _version, _system, pickle, order] = [next()?, next()?, next()?, next()?, next()?];
    let storages = (0..pickle.objects.len()).filter_map(|id| storage(&pickle, id));
    let sizes: HashMap<_, _> = storages.map(|(key, &(_, size, _))| (key, size)).collect();
    let (mut at, mut places) = (input.stream_position().map_err(Error::io(&file.path))?, Places::new());
    for &key in order.items(order.root).unwrap_or_default() {
        let (key, size) = order
            .text(key)
            .and_then(|key| sizes.get_key_value(key))
            .ok_or_else(|| file.error("its list of storages is damaged"))?;
        let bytes = file.number(at)?.saturating_mul(*size);
        file.check_holds(at + 8, bytes)?;
        places.insert((*key).to_owned(), (at + 8, bytes));
        at += 8 + bytes;
    }
    Ok((pickle, places))
}

/// Its key, and its type.
fn storage(pickle: &Pickle, id: Id) -> Option<(&str, &'static Storage)> {
    let Object::Persistent(description) = pickle.objects[id] else { return None };
    let &[_, kind, key, ..] = pickle.items(description)? else { return None };
    Some((pickle.text(key)?, STORAGES.iter().find(|storage| Some(storage.0) == pickle.text(kind))?))
}

/// The arguments, if the object is a call of one of these.
fn call<'a>(pickle: &'a Pickle, id: Id, functions: &[&str]) -> Option<&'a [Id]> {
    let Object::Call { function, arguments, .. } = pickle.objects[id] else { return None };
    pickle.items(arguments).filter(|_| pickle.text(function).is_some_and(|name| functions.contains(&name)))
}

/// `None` if the object is no tensor.
fn tensor(file: &Arc<WeightFile>, pickle: &Pickle, places: &Places, id: Id) -> Option<Result<Tensor, String>> {
    let id = call(pickle, id, &PARAMETER_MAKERS).and_then(<[_]>::first).map_or(id, |&data| data);
    let &[stored, offset, shape, strides, ..] = call(pickle, id, &TENSOR_MAKERS)? else { return None };
    let (key, &(kind, size, element)) = storage(pickle, stored)?;
    let Some(element) = element else {
        return Some(Err(format!("is a {kind}; supported: bfloat16, float16, float32")));
    };
    let counts = |id| {
        let items = pickle.items(id).filter(|items| items.len() <= MAX_AXES)?;
        items.iter().map(|&item| pickle.count(item)).collect::<Option<Vec<_>>>()
    };
    let inside = || {
        let (offset, shape, strides) = (pickle.count(offset)?, counts(shape)?, counts(strides)?);
        let reach = |last: usize, (len, stride): (&usize, &usize)| {
            last.checked_add(len.saturating_sub(1).checked_mul(*stride)?)
        };
        let (last, &(start, bytes)) = (shape.iter().zip(&strides).try_fold(offset, reach)?, places.get(key)?);
        (shape.len() == strides.len() && (last as u64) < bytes / size)
            .then(|| Stored::new(file, start + offset as u64 * size, element, &shape).with_strides(&strides).into())
    };
    Some(inside().ok_or_else(|| "reaches outside its storage".to_owned()))
}
