//! What the tests share: a running service, and checkpoints made to order.

mod binary;
mod checkpoints;
mod fixtures;
mod service;

use std::path::PathBuf;

pub use binary::{forebear, serve, stop};
pub use checkpoints::{Llama, NEURONS};
pub use fixtures::{
    Tensors, assert_gives, copy_fixture, edit_config, edit_json, edit_tensors, fixtures, open, outputs,
};
use serde_json::Value;
pub use service::{Answer, Service};

/// A tiny checkpoint that transformers wrote.
pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// What transformers computes from it.
pub fn expected(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name).join("expected.json")).unwrap()).unwrap()
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

pub fn numbers(value: &Value) -> Vec<f64> {
    items(value).iter().map(number).collect()
}

/// Compares magnitudes: each value within `tolerance` of the expected one's size, or of 1e-3.
#[track_caller]
pub fn assert_close(ours: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(ours.len(), expected.len());
    for (ours, expected) in ours.iter().zip(expected) {
        assert!((ours - expected).abs() <= tolerance * expected.abs().max(1e-3), "{ours} is not {expected}");
    }
}

/// Every file under a folder.
pub fn files_under(folder: &std::path::Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// A folder as a tar under `top`, with its links kept as links.
pub fn tar(folder: &std::path::Path, top: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.follow_symlinks(false);
    archive.append_dir_all(top, folder).unwrap();
    archive.into_inner().unwrap()
}

/// The result of an attribution of a new model, with the rest of its request.
pub async fn attribute(service: &Service, suspect: &Llama, request: Value) -> Value {
    let mut request = request;
    request["suspect"] = service.add(&uuid::Uuid::new_v4().to_string(), suspect).into();
    service.run("/attributions", request).await.result()
}

/// Asks until there is an answer, for what gives no signal of its own.
pub async fn eventually<T>(ask: impl AsyncFn() -> Option<T>) -> T {
    let asking = async {
        loop {
            match ask().await {
                Some(answer) => return answer,
                None => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
            }
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(60), asking).await.expect("it never came about")
}
