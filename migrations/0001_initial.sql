-- Every row belongs to a project, and nothing is shared between projects: that would reveal who holds what.
-- Text that users wrote is kept as `json`, which, unlike `jsonb`, keeps key order and accepts any string.

CREATE TABLE projects (
    project_id uuid PRIMARY KEY,
    name text NOT NULL UNIQUE,
    -- Here so that all workers agree. Neither ever leaves the server.
    sampling_seed bytea NOT NULL CHECK (length(sampling_seed) = 32),
    signing_key bytea NOT NULL CHECK (length(signing_key) = 32),
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE api_keys (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    name text NOT NULL,
    hash text NOT NULL UNIQUE,
    scopes text[] NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz,
    revoked_at timestamptz
);

CREATE TABLE uploads (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    -- Name, size, SHA-256 and blob key of each file kept, and the names of those passed over.
    files json NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON uploads (project_id, id);

-- A model by its content. A row means that every weight has been read and found finite.
CREATE TABLE contents (
    project_id uuid NOT NULL REFERENCES projects,
    digest text NOT NULL,
    manifest json NOT NULL,
    outline json NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, digest)
);

-- The places where a content's files have been seen.
CREATE TABLE copies (
    project_id uuid NOT NULL,
    digest text NOT NULL,
    location jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, digest, location),
    FOREIGN KEY (project_id, digest) REFERENCES contents ON DELETE CASCADE
);

-- A registration: a name for a content.
CREATE TABLE models (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL,
    name text NOT NULL,
    source text NOT NULL,
    digest text NOT NULL,
    reference boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name),
    FOREIGN KEY (project_id, digest) REFERENCES contents
);
CREATE INDEX ON models (project_id, digest);

CREATE TABLE fingerprints (
    project_id uuid NOT NULL,
    digest text NOT NULL,
    version integer NOT NULL,
    blob text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, digest, version),
    FOREIGN KEY (project_id, digest) REFERENCES contents
);

-- What is computed once for a content, such as its zone subspaces for one probe set. Each is a safetensors file.
CREATE TABLE derivations (
    project_id uuid NOT NULL,
    digest text NOT NULL,
    key text NOT NULL,
    data bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, digest, key),
    FOREIGN KEY (project_id, digest) REFERENCES contents ON DELETE CASCADE
);
ALTER TABLE derivations ALTER data SET STORAGE EXTERNAL;

-- A cache, by host, device, inode, size and both change times.
CREATE TABLE file_hashes (
    project_id uuid NOT NULL REFERENCES projects,
    stamp text NOT NULL,
    sha256 text NOT NULL,
    PRIMARY KEY (project_id, stamp)
);

CREATE TABLE datasets (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    kind text NOT NULL,
    name text,
    digest text NOT NULL,
    summary json NOT NULL,
    content json NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, kind, name)
);

CREATE TABLE jobs (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    kind text NOT NULL,
    lane text NOT NULL,
    label text,
    status text NOT NULL DEFAULT 'queued',
    request json NOT NULL,
    -- What each name in the request stood for when it was first resolved. A retry keeps it.
    pins jsonb NOT NULL,
    -- The stored things that must not be deleted until the job is done.
    inputs text[] NOT NULL,
    idempotency_key text,
    request_hash text NOT NULL,
    phase text NOT NULL DEFAULT 'queued',
    fraction double precision NOT NULL DEFAULT 0,
    cancel_requested boolean NOT NULL DEFAULT false,
    -- How often a worker has started it. A worker's writes count only while this is its own number.
    attempts integer NOT NULL DEFAULT 0,
    -- How many of those starts ended without a word.
    crashes integer NOT NULL DEFAULT 0,
    result json,
    error json,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    finished_at timestamptz,
    UNIQUE (project_id, idempotency_key)
);
CREATE INDEX ON jobs (project_id, id);
CREATE INDEX ON jobs (project_id, label) WHERE label IS NOT NULL;
CREATE INDEX ON jobs (project_id) WHERE status IN ('queued', 'running');

CREATE TABLE artifacts (
    project_id uuid NOT NULL REFERENCES projects,
    job_id uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    name text NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (job_id, name)
);
ALTER TABLE artifacts ALTER data SET STORAGE EXTERNAL;

-- Wakes the requests that are waiting for a job.
CREATE FUNCTION announce_finished_job() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('forebear_job_finished', NEW.id::text);
    RETURN NULL;
END $$;

CREATE TRIGGER job_finished AFTER UPDATE OF finished_at ON jobs
    FOR EACH ROW WHEN (NEW.finished_at IS NOT NULL) EXECUTE FUNCTION announce_finished_job();
