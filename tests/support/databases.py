"""PostgreSQL and MariaDB servers on loopback, and helpers that write and read their tables."""

import os
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import sqlalchemy as sa

from pipeline.services.ports import find_free_port
from processes import find_program, start_process, wait_until

PASSWORD = "open-sesame-7"


@contextmanager
def run_postgres():
    search_directories = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    bin_directory, port = Path(find_program("initdb", os.pathsep.join(search_directories))).parent, find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        Path(directory, "password").write_text(PASSWORD)

        def run_as_owner(name, *arguments):
            user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
            command = [bin_directory / name, "-D", "data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_as_owner(
            "initdb", "-U", "postgres", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync"
        )
        run_as_owner("pg_ctl", "start", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k {directory} -F")
        try:
            yield f"postgresql://postgres:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_as_owner("pg_ctl", "stop", "-m", "immediate")


@contextmanager
def run_mariadb():
    """Start a server with unsafe defaults: no strict mode, Latin-1, and a storage engine without transactions."""
    search_path, port = os.pathsep.join(["/usr/sbin", os.environ["PATH"]]), find_free_port()
    server, installer = find_program("mariadbd", search_path), find_program("mariadb-install-db", search_path)
    with tempfile.TemporaryDirectory() as directory:
        options = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        options += ["--user=root"] if os.geteuid() == 0 else []
        subprocess.run([installer, *options, "--skip-test-db"], check=True, capture_output=True)
        init_file = Path(directory, "init.sql")
        init_file.write_text(
            f"CREATE USER tester@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\nGRANT ALL ON *.* TO tester@'127.0.0.1';\n"
        )
        options += [f"--port={port}", "--bind-address=127.0.0.1", f"--socket={directory}/socket", "--skip-name-resolve"]
        options += [f"--init-file={init_file}", "--innodb-flush-log-at-trx-commit=0", "--sql-mode="]
        options += ["--character-set-server=latin1", "--default-storage-engine=MyISAM"]
        url = f"mysql+pymysql://tester:{PASSWORD}@127.0.0.1:{port}/mysql"

        def is_ready():
            with suppress(sa.exc.OperationalError):
                execute_sql(url, "SELECT 1")
                return True

        with start_process(Path(directory, "log"), server, *options):
            wait_until(is_ready)
            yield url


def open_engine(url):
    return sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")


def execute_sql(url, *statements):
    with open_engine(url).connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def create_database(server, options=""):
    name = f"db_{uuid.uuid4().hex}"
    execute_sql(server, f"CREATE DATABASE {name} {options}")
    return f"{server.rpartition('/')[0]}/{name}"


def write_frame(url, name, frame):
    frame.to_sql(name, open_engine(url), index=False, if_exists="append")


def read_frame(url, name):
    return pd.read_sql_table(name, open_engine(url))
