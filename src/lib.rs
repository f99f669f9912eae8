//! Forebear finds which language model a checkpoint descends from, and where a model keeps meaning.
//!
//! Data flows one way: request, job row, worker, checkpoint, engine, analysis, result row, report.
//! `docs/architecture.md` is the map.

pub mod analysis;
pub mod api;
pub mod checkpoint;
pub mod cli;
pub mod data_dir;
pub mod datasets;
pub mod domain;
pub mod engine;
pub mod jobs;
pub mod library;
pub mod report;
pub mod server;
pub mod settings;
pub mod store;
