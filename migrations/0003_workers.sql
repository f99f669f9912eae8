-- The jobs table is the queue. A worker picks its next job by whose turn it is and by the models that
-- it holds, and neither is known when a job is submitted.
DROP SCHEMA IF EXISTS forebear_queue CASCADE;

-- One for each device of each running process. It serves every project, so it belongs to none.
CREATE TABLE workers (
    id uuid PRIMARY KEY,
    -- Its host, device, memory and resident models.
    status json NOT NULL,
    -- How many jobs it runs at once in each lane.
    slots integer NOT NULL,
    -- The models that it has at hand, each as `PROJECT NAME`.
    holds text[] NOT NULL,
    -- The models that it has been asked to let go of, each as `PROJECT DIGEST`.
    evictions text[] NOT NULL DEFAULT '{}',
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE pinned_models (
    project_id uuid NOT NULL,
    digest text NOT NULL,
    PRIMARY KEY (project_id, digest),
    FOREIGN KEY (project_id, digest) REFERENCES contents ON DELETE CASCADE
);

-- When a worker last started one of its jobs.
ALTER TABLE projects ADD COLUMN served_at timestamptz NOT NULL DEFAULT 'epoch';

ALTER TABLE jobs
    -- Who runs it, and when that worker last said so.
    ADD COLUMN worker uuid,
    ADD COLUMN heard_at timestamptz NOT NULL DEFAULT now(),
    -- Attempts that found the database or the storage out of reach, and when to try again.
    ADD COLUMN setbacks integer NOT NULL DEFAULT 0,
    ADD COLUMN not_before timestamptz NOT NULL DEFAULT now(),
    -- The worker of the command that submitted it, which may read files that no other may.
    ADD COLUMN owner uuid,
    -- Its main model, as in `workers.holds`.
    ADD COLUMN wants text,
    -- A hash of all that its result depends on, if another job may share the result.
    ADD COLUMN memo text,
    -- Whether it must be computed anew, and else the job that computed it.
    ADD COLUMN fresh boolean NOT NULL DEFAULT false,
    ADD COLUMN repeats uuid,
    -- The job whose row holds its result and artifacts, if not its own. Deleting that one passes them on.
    ADD COLUMN shares uuid REFERENCES jobs;
CREATE INDEX ON jobs (shares) WHERE shares IS NOT NULL;
CREATE INDEX ON jobs (project_id, lane, id) WHERE status = 'queued';
CREATE INDEX ON jobs (worker) WHERE status = 'running';
CREATE INDEX ON jobs (project_id, memo, id) WHERE memo IS NOT NULL;

-- Postgres's own compression would take longer than all the rest of a repeated request.
DO $$
BEGIN
    ALTER TABLE jobs ALTER result SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE jobs ALTER result SET STORAGE EXTERNAL;
END $$;

CREATE FUNCTION announce_work() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify(TG_ARGV[0], '');
    RETURN NULL;
END $$;

CREATE TRIGGER job_queued AFTER INSERT OR UPDATE OF status ON jobs
    FOR EACH ROW WHEN (NEW.status = 'queued') EXECUTE FUNCTION announce_work('forebear_job_queued');
CREATE TRIGGER pins_changed AFTER INSERT OR DELETE ON pinned_models
    FOR EACH ROW EXECUTE FUNCTION announce_work('forebear_residency');
CREATE TRIGGER content_deleted AFTER DELETE ON contents
    FOR EACH ROW EXECUTE FUNCTION announce_work('forebear_residency');
CREATE TRIGGER eviction_asked AFTER UPDATE OF evictions ON workers
    FOR EACH ROW WHEN (NEW.evictions <> '{}') EXECUTE FUNCTION announce_work('forebear_residency');
