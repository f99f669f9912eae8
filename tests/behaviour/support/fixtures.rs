//! The tiny checkpoints that other tools wrote, opened and run without the service.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use forebear::{
    checkpoint::{Checkpoint, folder::Roots},
    domain::{Progress, Result},
    engine::{Batch, Compute, Model, Pass},
};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;

use super::{fixture, items, numbers};

/// The fixtures of a kind, by name.
pub fn fixtures(kind: &str) -> Vec<(String, PathBuf)> {
    let folders = fixture(kind).read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    folders.map(|path| (path.file_name().unwrap().to_str().unwrap().to_owned(), path)).collect()
}

/// Copies a fixture, and gives it the SentencePiece tokenizer.
pub fn copy_fixture(name: &str, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in [fixture(name), fixture("tokenizers/sentencepiece")].iter().flat_map(|from| super::files_under(from)) {
        fs::write(to.join(file.file_name().unwrap()), fs::read(&file).unwrap()).unwrap();
    }
}

/// An adapter's base is the folder beside it that it names.
pub fn open(path: &Path) -> Result<Checkpoint> {
    let roots = Roots::new(&["/".into()])?;
    let files = roots.open(path)?;
    Checkpoint::open(match files.wanted_base()? {
        Some((base, _)) => files.over(&roots.open(&path.join(base))?)?,
        None => files,
    })
}

/// Every block's output at the last token of the fixtures' sequence, and then its first logits.
pub fn outputs(path: &Path, compute: Compute) -> Result<Vec<f64>> {
    let (model, mut batch) = (Model::new(Arc::new(open(path)?), compute, false)?, Batch::default());
    model.checkpoint().check_finite(&Progress::silent())?;
    // Another sequence in the batch must change nothing.
    batch.add(&[1, 7, 9, 11]);
    let last = [*batch.add(&[1].into_iter().chain((7..500).step_by(23)).collect::<Vec<_>>()).last().unwrap()];
    let (mut pass, mut all, mut logits) = (Pass::start(&model, &batch)?, Vec::new(), Vec::new());
    for _ in 0..model.spec().layers {
        pass.advance(&Progress::silent())?;
        all.extend(pass.read(&last)?.into_values());
    }
    model.logits(pass.read_normed(&last)?, &mut logits)?;
    Ok(all.iter().chain(logits.iter().take(32)).map(|&value| value.into()).collect())
}

/// Within 1e-4 of what the checkpoint's own tools computed.
#[track_caller]
pub fn assert_gives(path: &Path, compute: Compute, answers: &Value, what: &str) {
    let ours = outputs(path, compute).unwrap_or_else(|error| panic!("{what}: {error}"));
    let theirs: Vec<f64> = items(&answers["states"]).iter().chain([&answers["logits"]]).flat_map(numbers).collect();
    let gap = ours.iter().zip(&theirs).map(|(ours, theirs)| (ours - theirs).abs()).fold(0.0, f64::max);
    assert!(ours.len() == theirs.len() && gap <= 1e-4, "{what} is off by {gap}");
}

pub fn edit_json(file: &Path, edit: impl FnOnce(&mut Value)) {
    let mut json = fs::read(file).map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap());
    edit(&mut json);
    fs::write(file, json.to_string()).unwrap();
}

pub fn edit_config(folder: &Path, key: &str, value: Value) {
    edit_json(&folder.join("config.json"), |config| config[key] = value);
}

pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn edit_tensors(file: &Path, edit: impl FnOnce(&mut Tensors)) {
    let bytes = fs::read(file).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let mut tensors: Tensors = stored
        .into_iter()
        .map(|(name, view)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec())))
        .collect();
    edit(&mut tensors);
    let views = tensors
        .iter()
        .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    fs::write(file, safetensors::serialize(views, None).unwrap()).unwrap();
}
