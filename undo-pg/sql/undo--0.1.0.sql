\echo Use "CREATE EXTENSION undo" to load this file. \quit

-- Every function is volatile and parallel unsafe, as by default. One that changes a file is not strict: a NULL is an
-- error there, and must not skip the change.

CREATE FUNCTION put(path text, data bytea, mode text DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_put_wrapper';
CREATE FUNCTION put(path text, data text, mode text DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_put_text_wrapper';
CREATE FUNCTION "create"(path text, data bytea, mode text DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_create_wrapper';
CREATE FUNCTION "create"(path text, data text DEFAULT '', mode text DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_create_text_wrapper';
CREATE FUNCTION write(path text, data bytea, "offset" bigint DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_write_wrapper';
CREATE FUNCTION write(path text, data text, "offset" bigint DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_write_text_wrapper';
CREATE FUNCTION truncate(path text, length bigint) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_truncate_wrapper';
CREATE FUNCTION chmod(path text, mode text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_chmod_wrapper';
CREATE FUNCTION chown(path text, uid bigint DEFAULT NULL, gid bigint DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_chown_wrapper';
CREATE FUNCTION set_mtime(path text, mtime timestamptz) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_set_mtime_wrapper';
CREATE FUNCTION setxattr(path text, name text, data bytea) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_setxattr_wrapper';
CREATE FUNCTION setxattr(path text, name text, data text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_setxattr_text_wrapper';
CREATE FUNCTION removexattr(path text, name text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_removexattr_wrapper';
CREATE FUNCTION mkdir(path text, mode text DEFAULT NULL, parents boolean DEFAULT false) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_mkdir_wrapper';
CREATE FUNCTION symlink(path text, target text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_symlink_wrapper';
CREATE FUNCTION link("from" text, "to" text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_link_wrapper';
CREATE FUNCTION rename("from" text, "to" text, flag text DEFAULT NULL) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_rename_wrapper';
CREATE FUNCTION unlink(path text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_unlink_wrapper';
CREATE FUNCTION rmdir(path text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_rmdir_wrapper';
CREATE FUNCTION remove_tree(path text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_remove_tree_wrapper';
CREATE FUNCTION lock(path text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_lock_wrapper';
CREATE FUNCTION apply(ops jsonb) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_apply_wrapper';
CREATE FUNCTION drain() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_drain_wrapper';

CREATE FUNCTION read(path text, "offset" bigint DEFAULT NULL, length bigint DEFAULT NULL) RETURNS bytea
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_read_wrapper';
CREATE FUNCTION getxattr(path text, name text) RETURNS bytea
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'undo_getxattr_wrapper';
CREATE FUNCTION "exists"(path text) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'undo_exists_wrapper';
CREATE FUNCTION stat(path text) RETURNS TABLE (
    type text, mode text, uid bigint, gid bigint, size bigint, ino text, nlink bigint, mtime timestamptz, target text,
    xattrs json
)
    LANGUAGE c STRICT ROWS 1 AS 'MODULE_PATHNAME', 'undo_stat_wrapper';
CREATE FUNCTION list(path text) RETURNS TABLE (name text)
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'undo_list_wrapper';
CREATE FUNCTION transactions_as_json() RETURNS json
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_transactions_as_json_wrapper';

CREATE VIEW transactions AS SELECT * FROM pg_catalog.json_to_recordset(transactions_as_json()) AS t (
    state text, xid bigint, gid text, records bigint, applied bigint, undo_bytes bigint, held_bytes bigint,
    waits_for bigint, error text, command text, pid integer, age_seconds double precision
);

-- Roles belong to the cluster, so another database may have made them.
DO $$ BEGIN
    IF pg_catalog.to_regrole('undo_read') IS NULL THEN CREATE ROLE undo_read; END IF;
    IF pg_catalog.to_regrole('undo_write') IS NULL THEN CREATE ROLE undo_write IN ROLE undo_read; END IF;
END $$;

REVOKE ALL ON SCHEMA undo FROM PUBLIC;
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA undo FROM PUBLIC;
REVOKE ALL ON transactions FROM PUBLIC;

GRANT USAGE ON SCHEMA undo TO undo_read, undo_write;
GRANT SELECT ON transactions TO undo_read, undo_write;
GRANT EXECUTE ON FUNCTION undo.read, undo.getxattr, undo.exists, undo.stat, undo.list, undo.transactions_as_json
    TO undo_read;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA undo TO undo_write;
