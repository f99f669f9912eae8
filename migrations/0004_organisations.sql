-- Whether a project may read `file:` models, which every project that may would see.
ALTER TABLE projects ADD COLUMN model_roots boolean NOT NULL DEFAULT false;
UPDATE projects SET model_roots = true;

-- The only keys so far were the installation's own.
UPDATE api_keys SET scopes = '{operator}';
CREATE INDEX ON api_keys (project_id, id);

CREATE TABLE audit_log (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    at timestamptz NOT NULL DEFAULT now(),
    key_id uuid,
    key_name text NOT NULL,
    method text NOT NULL,
    path text NOT NULL,
    -- An entry is made before the request is handled, and these are filled in after.
    status integer,
    location text
);
CREATE INDEX ON audit_log (project_id, id);
CREATE INDEX ON audit_log (at);

-- Every blob, from before its first byte is written until after its last is deleted. So no crash leaves
-- litter, and nothing is ever deleted merely for being unknown. It may outlive its project.
CREATE TABLE blobs (
    key text PRIMARY KEY,
    project_id uuid NOT NULL,
    -- Unknown for those stored before this table.
    sha256 text,
    -- While no row names it yet: who is writing it.
    draft uuid,
    -- Null while a row names it. A draft's writer keeps putting it off.
    delete_at timestamptz
);
CREATE INDEX ON blobs (delete_at) WHERE delete_at IS NOT NULL;

CREATE FUNCTION blobs_of(files json) RETURNS text[] LANGUAGE sql IMMUTABLE
    RETURN ARRAY(SELECT file ->> 'blob' FROM json_array_elements(files) file);

INSERT INTO blobs (key, project_id)
    SELECT blob, project_id FROM fingerprints
    UNION SELECT unnest(blobs_of(files -> 'kept')), project_id FROM uploads
    UNION SELECT unnest(blobs_of(content)), project_id FROM datasets WHERE kind = 'sae';

-- A checkpoint that is arriving by tus. When it is whole, it becomes the upload of the same id.
CREATE TABLE resumable_uploads (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    length bigint NOT NULL,
    received bigint NOT NULL DEFAULT 0,
    metadata text,
    expires_at timestamptz NOT NULL
);

CREATE TABLE resumable_parts (
    project_id uuid NOT NULL REFERENCES projects,
    upload_id uuid NOT NULL REFERENCES resumable_uploads ON DELETE CASCADE,
    start bigint NOT NULL,
    blob text NOT NULL,
    PRIMARY KEY (upload_id, start)
);

CREATE FUNCTION release_blobs() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    keys text[];
BEGIN
    CASE TG_TABLE_NAME
        WHEN 'uploads' THEN keys := blobs_of(OLD.files -> 'kept');
        WHEN 'datasets' THEN keys := blobs_of(OLD.content);
        ELSE keys := ARRAY[OLD.blob];
    END CASE;
    UPDATE blobs SET delete_at = now() WHERE key = ANY(keys);
    RETURN NULL;
END $$;

CREATE TRIGGER blobs_released AFTER DELETE ON uploads FOR EACH ROW EXECUTE FUNCTION release_blobs();
CREATE TRIGGER blobs_released AFTER DELETE ON fingerprints FOR EACH ROW EXECUTE FUNCTION release_blobs();
CREATE TRIGGER blobs_released AFTER DELETE ON resumable_parts FOR EACH ROW EXECUTE FUNCTION release_blobs();
CREATE TRIGGER blobs_released AFTER DELETE ON datasets FOR EACH ROW WHEN (OLD.kind = 'sae') EXECUTE FUNCTION release_blobs();

-- What a job's event stream shows, numbered from 1.
CREATE TABLE job_events (
    project_id uuid NOT NULL REFERENCES projects,
    job_id uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number integer NOT NULL,
    status text NOT NULL,
    phase text NOT NULL,
    fraction double precision NOT NULL,
    attempts integer NOT NULL,
    at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (job_id, number)
);
INSERT INTO job_events
    SELECT project_id, id, 1, status, phase, fraction, attempts, coalesce(finished_at, created_at) FROM jobs;
CREATE INDEX ON jobs (finished_at);

CREATE FUNCTION record_job_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO job_events
        SELECT NEW.project_id, NEW.id, coalesce(max(number), 0) + 1, NEW.status, NEW.phase, NEW.fraction, NEW.attempts
        FROM job_events WHERE job_id = NEW.id;
    RETURN NULL;
END $$;

CREATE TRIGGER job_submitted AFTER INSERT ON jobs FOR EACH ROW EXECUTE FUNCTION record_job_event();
-- A phase whose numbers alone have changed, such as a download's, is no news.
CREATE TRIGGER job_moved AFTER UPDATE ON jobs FOR EACH ROW
    WHEN ((OLD.status, floor(OLD.fraction * 100), translate(OLD.phase, '0123456789', ''))
       <> (NEW.status, floor(NEW.fraction * 100), translate(NEW.phase, '0123456789', '')))
    EXECUTE FUNCTION record_job_event();

CREATE TABLE webhooks (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    url text NOT NULL,
    events text[] NOT NULL,
    -- Signing needs the secret itself, so it cannot be stored as a hash.
    secret bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON webhooks (project_id, id);

-- Made in the transaction that ends the job, so none is lost and none tells of an end that did not happen.
CREATE TABLE deliveries (
    id uuid PRIMARY KEY,
    project_id uuid NOT NULL REFERENCES projects,
    webhook_id uuid NOT NULL REFERENCES webhooks ON DELETE CASCADE,
    payload json NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    -- Null once it has been delivered or given up.
    next_attempt_at timestamptz DEFAULT now(),
    delivered_at timestamptz,
    last_error text,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON deliveries (webhook_id, id);
CREATE INDEX ON deliveries (next_attempt_at) WHERE next_attempt_at IS NOT NULL;

-- Sorts by time, as a UUID of version 7 does.
CREATE FUNCTION ordered_uuid() RETURNS uuid LANGUAGE sql VOLATILE
    RETURN (lpad(to_hex((extract(epoch FROM clock_timestamp()) * 1000)::bigint), 12, '0') || '7'
        || right(replace(gen_random_uuid()::text, '-', ''), 19))::uuid;

CREATE FUNCTION queue_deliveries() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO deliveries (id, project_id, webhook_id, payload)
        SELECT ordered_uuid(), project_id, id, json_build_object(
            'type', 'job.' || NEW.status,
            'timestamp', NEW.finished_at,
            'data', json_build_object('id', NEW.id, 'kind', NEW.kind, 'label', NEW.label, 'status', NEW.status))
        FROM webhooks WHERE project_id = NEW.project_id AND 'job.' || NEW.status = ANY(events) FOR KEY SHARE;
    RETURN NULL;
END $$;

CREATE TRIGGER job_ended AFTER UPDATE OF finished_at ON jobs
    FOR EACH ROW WHEN (OLD.finished_at IS NULL AND NEW.finished_at IS NOT NULL) EXECUTE FUNCTION queue_deliveries();
