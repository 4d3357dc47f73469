#!/usr/bin/env bash
# A local Airflow with gme_nightly, on SQLite and loopback, until Ctrl-C. Needs GME_CONFIG and AIRFLOW_HOME.
set -euo pipefail
port="${PORT:-8080}"
mkdir -p "$AIRFLOW_HOME/dags"
echo "from gme_pipeline.dags.gme_nightly import dag  # an Airflow DAG" > "$AIRFLOW_HOME/dags/gme.py"
echo "from gme_pipeline.dags.gme_refresh import dag  # an Airflow DAG" > "$AIRFLOW_HOME/dags/gme_refresh.py"

# Other terminals source this file to reach the same Airflow.
printf 'export %s=%q\n' \
  PATH "$PATH" GME_CONFIG "$GME_CONFIG" AIRFLOW_HOME "$AIRFLOW_HOME" \
  AIRFLOW__CORE__LOAD_EXAMPLES false \
  AIRFLOW__CORE__PARALLELISM 2 \
  AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION false \
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL "http://127.0.0.1:$port/execution/" \
  AIRFLOW__API__BASE_URL "http://127.0.0.1:$port" > "$AIRFLOW_HOME/env"
source "$AIRFLOW_HOME/env"
AIRFLOW__API_AUTH__JWT_SECRET="$(python -c 'import secrets; print(secrets.token_hex(64))')"
export AIRFLOW__API_AUTH__JWT_SECRET

log="$AIRFLOW_HOME/servers.log"
airflow db migrate >> "$log" 2>&1
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
airflow api-server --host 127.0.0.1 --port "$port" >> "$log" 2>&1 &
airflow dag-processor >> "$log" 2>&1 &
airflow scheduler --skip-serve-logs >> "$log" 2>&1 &
echo "Airflow is starting at http://127.0.0.1:$port. Log in as admin; the password is in"
echo "$AIRFLOW_HOME/simple_auth_manager_passwords.json.generated"
echo "For its CLI in another terminal: source $AIRFLOW_HOME/env"
wait -n || { echo "A server has stopped; see $log" >&2; exit 1; }
