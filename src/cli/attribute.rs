//! `forebear attribute`: one attribution, on a server that is running or on one started for it.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    client::Client,
    terminal::{self, Meter},
};
use crate::{
    analysis::attribution::{Attribution, Verdict},
    api::{Job, Upload},
    data_dir::DataDir,
    domain::{Code, Depth, Label, ModelName, Result, ensure},
    jobs::attribution::AttributionRequest,
    report::{Document, Subject, verdict_text},
    server::Server,
    settings::{Role, Settings},
};

const INCONCLUSIVE: u8 = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder, a GGUF file, hf:OWNER/NAME[@REVISION], or any other name of a model
    suspect: String,
    /// A reference, named the same way; may be repeated [default: every registered reference]
    #[arg(long, value_name = "MODEL")]
    against: Vec<String>,
    /// What the suspect is said to descend from, named the same way
    #[arg(long, value_name = "MODEL")]
    claimed_base: Option<String>,
    /// quick reads weights only; full also runs the models
    #[arg(long, default_value_t, value_name = "quick|full")]
    depth: Depth,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// Also write the report, one HTML file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// A server to use, with its key in FOREBEAR_API_KEY
    #[arg(long, env = "FOREBEAR_SERVER", value_name = "URL")]
    server: Option<String>,
    /// Text by which to find the job again
    #[arg(long)]
    label: Option<Label>,
}

/// A model as it was typed.
enum Typed {
    Name(ModelName),
    Folder(PathBuf),
}

impl Typed {
    fn parse(text: &str) -> Result<Self> {
        let (path, named) = (Path::new(text), text.parse::<ModelName>());
        match named {
            Ok(ModelName::Registered(_)) | Err(_) if path.exists() => Ok(Self::Folder(std::path::absolute(path)?)),
            Ok(ModelName::Registered(_)) if path.is_absolute() || text.starts_with('.') => {
                Err(Code::ModelNotFound.because(format!("there is no folder {text}")))
            }
            named => named.map(Self::Name),
        }
    }
}

struct Audit<'a> {
    arguments: &'a Arguments,
    client: Client,
    meter: &'a Meter,
    interrupted: &'a CancellationToken,
    /// To be deleted afterwards.
    uploads: Vec<Upload>,
    /// How each folder was typed, by the name that the server knows it under.
    typed: HashMap<String, String>,
}

pub async fn attribute(arguments: Arguments, settings: Settings) -> Result<ExitCode> {
    let models = [&arguments.suspect]
        .into_iter()
        .chain(&arguments.against)
        .chain(&arguments.claimed_base)
        .map(|text| Ok((text, Typed::parse(text)?)))
        .collect::<Result<Vec<_>>>()?;
    let (interrupted, meter) = (terminal::interruption()?, Meter::new());
    let connecting = interrupted.run_until_cancelled(connect(arguments.server.as_deref(), settings, &meter)).await;
    let (client, server) = connecting.ok_or_else(|| Code::Cancelled.because("interrupted"))??;
    let mut audit = Audit {
        arguments: &arguments,
        client,
        meter: &meter,
        interrupted: &interrupted,
        uploads: Vec::new(),
        typed: HashMap::new(),
    };
    let mut outcome = audit.run(&models, arguments.server.is_none()).await;
    if arguments.server.is_none() && outcome.as_ref().is_err_and(|error| error.code == Code::PathNotAllowed) {
        outcome = audit.run(&models, false).await;
    }
    let Audit { client, uploads, typed, .. } = audit;
    for upload in &uploads {
        client.delete_upload(upload).await.ok();
    }
    drop((client, meter));
    let shown = outcome.and_then(|job| show(&arguments, job, &typed));
    if let Some(server) = server {
        server.stop().await;
    }
    shown
}

/// The server to use, and the one that was started for this command, if any.
async fn connect(url: Option<&str>, settings: Settings, meter: &Meter) -> Result<(Client, Option<Server>)> {
    let folder = || DataDir::create(&settings.data_dir()?);
    if let Some(url) = url {
        // The data folder's key is sent only to the server that is running on it.
        let host = url.trim_start_matches("http://").trim_end_matches('/').replace("localhost:", "127.0.0.1:");
        let own = || {
            folder()
                .ok()
                .filter(|folder| folder.address().is_some_and(|address| address.to_string() == host))?
                .key()
                .ok()
        };
        let key = settings.api_key.clone().or_else(own);
        let key = key.ok_or_else(|| Code::Unauthorized.because("set FOREBEAR_API_KEY to a key of that server"))?;
        return Ok((Client::new(url, key)?, None));
    }
    let folder = folder()?;
    loop {
        if let Some(lease) = folder.lease()? {
            // It announces no address, since it would vanish under anyone who used it.
            let listen = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
            let server =
                Server::start_private(&Settings { listen, role: Role::All, ..settings.reading_anywhere() }, lease)
                    .await?;
            return Ok((Client::new(&server.address.unwrap_or(listen).to_string(), server.key.clone())?, Some(server)));
        }
        if let Some(address) = folder.address() {
            return Ok((Client::new(&address.to_string(), settings.api_key.map_or_else(|| folder.key(), Ok)?)?, None));
        }
        meter.show("waiting for another Forebear command that is using the data folder", 0.0);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

impl Audit<'_> {
    /// With `in_place`, the server reads folders where they lie. Otherwise they are uploaded.
    async fn run(&mut self, models: &[(&String, Typed)], in_place: bool) -> Result<Job> {
        let mut names = Vec::new();
        for (text, model) in models {
            let name = match model {
                Typed::Name(name) => name.clone(),
                Typed::Folder(path) if in_place => ModelName::File(path.clone()),
                Typed::Folder(path) => {
                    self.meter.show(&format!("uploading {text}"), 0.0);
                    let upload = self.interrupted.run_until_cancelled(self.client.upload(path)).await;
                    self.uploads.extend(upload.transpose()?);
                    ensure!(!self.interrupted.is_cancelled(), Cancelled, "interrupted");
                    self.uploads[self.uploads.len() - 1].model.clone()
                }
            };
            self.typed.insert(name.to_string(), (*text).clone());
            names.push(name);
        }
        let (suspect, Arguments { depth, label, .. }) = (names.remove(0), self.arguments);
        let claimed_base = self.arguments.claimed_base.as_ref().and_then(|_| names.pop());
        let request = AttributionRequest {
            claimed_base,
            suspect,
            against: (!names.is_empty()).then_some(names),
            depth: *depth,
            probe_set: None,
            label: label.clone(),
        };
        self.client.run("/attributions", &request, self.meter, self.interrupted).await
    }
}

/// Puts each model's name as it was typed wherever the findings name one.
fn rename(value: &mut Value, typed: &HashMap<String, String>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| rename(item, typed)),
        Value::Object(fields) => {
            fields.iter_mut().filter(|(key, _)| *key != "reproduce").for_each(|(_, field)| rename(field, typed))
        }
        Value::String(name) if typed.contains_key(name) => *name = typed[name].clone(),
        _ => {}
    }
}

fn show(arguments: &Arguments, job: Job, typed: &HashMap<String, String>) -> Result<ExitCode> {
    let text = job.result.as_ref().map_or("null", |result| result.get());
    let mut result: Value = serde_json::from_str(text)?;
    let attribution: Attribution = serde::Deserialize::deserialize(&result)?;
    if arguments.json {
        rename(&mut result, typed);
        terminal::print(&result.to_string())?;
    } else {
        terminal::print(&verdict_text(&arguments.suspect, &attribution, |name| {
            typed.get(&name.to_string()).cloned().unwrap_or_else(|| name.to_string())
        }))?;
    }
    if let Some(path) = &arguments.report {
        let Job { id, kind, label, finished_at, .. } = job;
        let subject = Subject {
            id,
            kind,
            label,
            finished_at,
            request: job.request.get().into(),
            result: text.into(),
            shown: typed.clone(),
        };
        terminal::write_file(path, Document::of(&subject)?.html()?)?;
    }
    Ok(if attribution.verdict == Verdict::Inconclusive { INCONCLUSIVE.into() } else { ExitCode::SUCCESS })
}
