//! The product's behaviour, through its HTTP interface, its command line and its library.

mod attribution;
mod bad_checkpoints;
mod command_line;
mod devices;
mod engine;
mod evidence;
mod families;
mod formats;
mod hostile_files;
mod hub;
mod jobs;
mod lineage;
mod models;
mod probe_files;
mod real_files;
mod service;
mod spectral;
mod spectral_files;
mod support;
mod uploads;
mod zones;
