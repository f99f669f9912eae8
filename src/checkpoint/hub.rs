//! Models on the Hugging Face Hub, downloaded into the cache that other Hub tools share.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::TryStreamExt;
use hf_hub::{
    HFClient, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
    repository::RepoTreeEntry,
};
use tokio::runtime::Handle;

use super::{
    HubDates, ModelFiles,
    archive::clean_path,
    folder, select,
    selection::{as_on_the_hub, gguf_parts},
    worth_keeping,
};
use crate::domain::{Code, Error, HubRepo, Progress, Result, ensure, fail};

/// How long the Hub may send nothing before it counts as unreachable.
const PATIENCE: Duration = Duration::from_secs(300);

/// The Hub gives this as the day on which every older repository was made.
const FIRST_RECORDED_DAY: &str = "2022-03-02";

/// Where the Hub is. What is left unset comes from the `HF_*` environment variables.
#[derive(Clone, Debug, Default)]
pub struct HubSettings {
    pub offline: bool,
    pub endpoint: Option<String>,
    pub cache: Option<PathBuf>,
}

/// Its methods block, so they are for the threads that run jobs.
pub struct Hub {
    settings: HubSettings,
    client: OnceLock<Result<HFClient>>,
    runtime: Handle,
}

#[derive(Default)]
struct Received(AtomicU64);

impl ProgressHandler for Received {
    fn on_progress(&self, event: &ProgressEvent) {
        let bytes = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => *bytes_completed,
            _ => return,
        };
        self.0.fetch_max(bytes, Relaxed);
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Hub {
    pub fn new(settings: HubSettings, runtime: Handle) -> Self {
        Self { settings, client: OnceLock::new(), runtime }
    }

    fn cache(&self) -> PathBuf {
        self.settings.cache.clone().unwrap_or_else(hf_hub::resolve_cache_dir)
    }

    fn repo_cache(&self, repo: &HubRepo) -> PathBuf {
        self.cache().join(format!("models--{}--{}", repo.owner, repo.name))
    }

    fn client(&self) -> Result<&HFClient> {
        let build = || {
            let mut builder = HFClient::builder().cache_dir(self.cache());
            if let Some(endpoint) = &self.settings.endpoint {
                builder = builder.endpoint(endpoint);
            }
            builder
                .build()
                .map_err(|error| Code::InvalidSettings.because(format!("the Hub client cannot start: {error}")))
        };
        self.client.get_or_init(build).as_ref().map_err(Clone::clone)
    }

    /// Waits for a Hub call, reporting progress so that the job can be cancelled meanwhile.
    fn wait<T>(
        &self,
        repo: &HubRepo,
        call: impl Future<Output = Result<T, HFError>>,
        report: impl Fn() -> Result<u64>,
    ) -> Result<T> {
        self.runtime.block_on(async {
            let mut call = std::pin::pin!(call);
            let (mut received, mut heard) = (0, tokio::time::Instant::now());
            loop {
                if let Ok(answer) = tokio::time::timeout(Duration::from_millis(100), &mut call).await {
                    return answer.map_err(|error| explain(repo, error));
                }
                let now = report()?;
                if now > received {
                    (received, heard) = (now, tokio::time::Instant::now());
                }
                ensure!(
                    heard.elapsed() < PATIENCE,
                    HubUnavailable,
                    "the Hub sent nothing for {} s; try again later",
                    PATIENCE.as_secs()
                );
            }
        })
    }

    /// The commit that a branch or tag stands at, with the Hub's dates. Without the Hub, where it last stood.
    pub fn pin(&self, repo: &HubRepo, revision: Option<&str>, progress: &Progress) -> Result<(String, HubDates)> {
        let revision = revision.unwrap_or("main");
        if is_commit(revision) {
            return Ok((revision.into(), HubDates::default()));
        }
        let note = self.repo_cache(repo).join("refs").join(revision);
        let cached = std::fs::read_to_string(&note)
            .ok()
            .map(|commit| commit.trim().to_owned())
            .filter(|commit| is_commit(commit));
        let undated = |commit| (commit, HubDates::default());
        if self.settings.offline {
            return cached.ok_or_else(|| not_cached(repo)).map(undated);
        }
        let model = self.client()?.model(&repo.owner, &repo.name);
        match self.wait(repo, model.info().revision(revision).send(), || progress.check().map(|()| 0)) {
            Ok(info) => {
                let Some(commit) = info.sha.filter(|commit| is_commit(commit)) else {
                    fail!(HubUnavailable, "the Hub named no commit for {repo}")
                };
                if cached.as_ref() != Some(&commit) {
                    note.parent().map(std::fs::create_dir_all).transpose()?;
                    std::fs::write(&note, &commit)?;
                }
                let date = |text: Option<String>| text?.parse().ok();
                Ok((
                    commit,
                    HubDates {
                        created_at: date(info.created_at.filter(|created| !created.starts_with(FIRST_RECORDED_DAY))),
                        modified_at: date(info.last_modified),
                    },
                ))
            }
            Err(error) if error.code == Code::HubUnavailable => cached.ok_or(error).map(undated),
            Err(error) => Err(error),
        }
    }

    /// The size of each file at the top of a repository, or else at any depth under a folder of it.
    fn list(
        &self,
        repo: &HubRepo,
        commit: &str,
        folder: Option<&str>,
        progress: &Progress,
    ) -> Result<BTreeMap<String, u64>> {
        if self.settings.offline {
            return Err(not_cached(repo));
        }
        let model = self.client()?.model(&repo.owner, &repo.name);
        let tree = model
            .list_tree()
            .revision(commit)
            .recursive(folder.is_some())
            .maybe_path_in_repo(folder.filter(|folder| !folder.is_empty()));
        let entries =
            self.wait(repo, async { tree.send()?.try_collect::<Vec<_>>().await }, || progress.check().map(|()| 0))?;
        let files = entries.into_iter().filter_map(|entry| {
            if let RepoTreeEntry::File { path, size, .. } = entry { Some((path, size)) } else { None }
        });
        Ok(files
            .filter(|(path, _)| clean_path(path).as_ref() == Ok(path) && (folder.is_some() || !path.contains('/')))
            .collect())
    }

    fn download(&self, repo: &HubRepo, commit: &str, name: &str, size: u64, progress: &Progress) -> Result<PathBuf> {
        let (model, received) = (self.client()?.model(&repo.owner, &repo.name), Arc::new(Received::default()));
        let path = self.wait(
            repo,
            model.download_file().filename(name).revision(commit).progress(received.clone()).send(),
            || {
                let bytes = received.0.load(Relaxed);
                let phase = format!(
                    "downloading {}/{}/{name}: {} of {} MB",
                    repo.owner,
                    repo.name,
                    bytes / 1_000_000,
                    size.div_ceil(1_000_000)
                );
                progress.named(phase).step(bytes as usize, size as usize).map(|()| bytes)
            },
        )?;
        let stored = path.metadata()?.len();
        ensure!(
            stored == size,
            BadCheckpoint,
            "{} has {stored} bytes where the Hub has {size}; delete it and try again",
            path.display()
        );
        Ok(path)
    }

    /// The model's files at a commit, among those `wanted`, downloading those that the cache lacks.
    pub fn open(
        &self,
        repo: &HubRepo,
        commit: &str,
        wanted: &dyn Fn(&str) -> bool,
        progress: &Progress,
    ) -> Result<ModelFiles> {
        let (folder, file) = repo.file.as_deref().map_or((None, None), |path| match path.rsplit_once('/') {
            Some((folder, name)) => (Some(folder), Some(name)),
            None => (None, Some(path)),
        });
        let sizes = match self.list(repo, commit, folder, progress) {
            Err(error) if error.code == Code::HubUnavailable && !self.snapshot(repo, commit).exists() => {
                return Err(error);
            }
            Err(error) if error.code == Code::HubUnavailable => return self.open_cached(repo, commit, wanted),
            listed => listed?,
        };
        let start = folder.map_or_else(String::new, |folder| format!("{folder}/"));
        let names = sizes
            .keys()
            .filter_map(|path| path.strip_prefix(&start))
            .filter(|name| wanted(name) && !name.contains('/'));
        let listing = names.map(String::from).collect();
        let listing = file.map(|file| gguf_parts(&listing, file)).unwrap_or_else(|| as_on_the_hub(listing));
        ensure!(file.is_none() || !listing.is_empty(), HubNotFound, "the Hub has no file {repo} at that revision");
        let size = |name: &str| sizes[&format!("{start}{name}")];
        let total =
            listing.iter().filter(|name| worth_keeping(name)).map(|name| size(name) as f64).sum::<f64>().max(1.0);
        let mut finished = 0.0;
        select(&listing, |name| {
            let started = finished;
            finished += size(name) as f64 / total;
            self.download(repo, commit, &format!("{start}{name}"), size(name), &progress.span(started, finished))
        })
    }

    /// The files under a folder of a repository that `choose` picks from their paths.
    pub fn open_folder(
        &self,
        repo: &HubRepo,
        commit: &str,
        folder: &str,
        choose: impl Fn(Vec<String>) -> Result<Vec<String>>,
        progress: &Progress,
    ) -> Result<Vec<(String, PathBuf)>> {
        let snapshot = self.snapshot(repo, commit);
        let (paths, sizes) = match self.list(repo, commit, Some(folder), progress) {
            Err(error) if error.code == Code::HubUnavailable => {
                let cached = folder::list_deep(&snapshot.join(folder)).map_err(|_| error)?;
                (
                    cached.iter().map(|name| clean_path(&format!("{folder}/{name}"))).collect::<Result<_>>()?,
                    BTreeMap::new(),
                )
            }
            listed => listed.map(|sizes| (sizes.keys().cloned().collect(), sizes))?,
        };
        let fetch = |path: &str| {
            sizes
                .get(path)
                .map_or_else(|| Ok(snapshot.join(path)), |&size| self.download(repo, commit, path, size, progress))
        };
        choose(paths)?.into_iter().map(|path| fetch(&path).map(|file| (path, file))).collect()
    }

    fn snapshot(&self, repo: &HubRepo, commit: &str) -> PathBuf {
        self.repo_cache(repo).join("snapshots").join(commit)
    }

    /// The model's files at a commit, as far as the cache holds them.
    pub fn open_cached(&self, repo: &HubRepo, commit: &str, wanted: &dyn Fn(&str) -> bool) -> Result<ModelFiles> {
        let path = self.snapshot(repo, commit).join(repo.file.as_deref().unwrap_or(""));
        let (folder, mut listing) = folder::list_model(&path).map_err(|_| not_cached(repo))?;
        listing.retain(|name| wanted(name));
        select(&as_on_the_hub(listing), |name| Ok(folder.join(name)))
    }
}

fn not_cached(repo: &HubRepo) -> Error {
    Code::HubUnavailable
        .because(format!("{repo} is not in the Hub cache and the server is offline; download it first, or upload it"))
}

fn explain(repo: &HubRepo, error: HFError) -> Error {
    let missing = || {
        Code::HubNotFound.because(format!(
            "the Hub has no model {repo} at that revision; check the spelling, and set HF_TOKEN on the server if it is private"
        ))
    };
    match error {
        HFError::AuthRequired { context } | HFError::Forbidden { context } => {
            let said = context.server_message.as_deref().unwrap_or(&context.body);
            let gated = context.error_code.as_deref() == Some("GatedRepo")
                || ["gated", "restricted"].iter().any(|word| said.contains(word));
            if gated {
                Code::HubGated.because(format!(
                    "{repo} is gated: request access at https://huggingface.co/{}/{}, then set HF_TOKEN on the server to a token of that account", repo.owner, repo.name
                ))
            } else if context.status == 401 {
                // The Hub answers so for a repository that does not exist, so as not to reveal private ones.
                missing()
            } else {
                let said: String = said.trim().chars().take(200).collect();
                Code::HubNotFound.because(format!(
                    "the Hub refused access to {repo} ({said}); check HF_TOKEN and HF_ENDPOINT on the server"
                ))
            }
        }
        HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } | HFError::EntryNotFound { .. } => missing(),
        HFError::Io(error) => error.into(),
        HFError::RateLimited { .. } => {
            Code::HubUnavailable.because("the Hub is limiting requests; try again later, or set HF_TOKEN on the server")
        }
        // A request's error would show its address, which may be signed.
        HFError::Request { source, .. } => Code::HubUnavailable
            .because(format!("the Hub cannot be reached ({}); try again later", source.without_url())),
        other => Code::HubUnavailable.because(format!("the Hub failed to serve {repo} ({other}); try again later")),
    }
}
