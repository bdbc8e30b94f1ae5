// The admin API's responses, as far as the console reads them.

export type Tokens = Record<"input" | "cache_read" | "cache_write" | "output", number>;
export type Permission = Record<string, string>;
export type Actor = { kind: string; name?: string };

export interface Identity {
  actor: Actor;
  role: "viewer" | "approver" | "orchestrator" | "admin";
  read_only: boolean;
  pool?: string | null;
}

export interface Usage {
  requests: number;
  refused: number;
  bytes_sent: number;
  bytes_received: number;
  cost_usd: string;
  tokens: Tokens;
}

export interface Status {
  version: string;
  ready: boolean;
  store_up: boolean;
  vault_up: boolean;
  audit_up: boolean;
  last_reload_ok: boolean;
  reload_error: string | null;
  firewall_problem: string | null;
  ca_expires_at: string;
  started_at: string;
  in_fleet: boolean;
  sessions: number;
  connections: number;
  totals: Usage;
}

export interface Sample {
  time: string;
  requests: number;
  refused: number;
}

export interface Session {
  id: string;
  profile: string;
  state: "active" | "expired" | "ended";
  source: string[];
  pool: string | null;
  labels: Record<string, string>;
  vars: Record<string, string>;
  services: string[] | null;
  budget_usd: string | null;
  held_usd: string;
  created_at: string;
  last_active: string;
  expires_at: string | null;
  usage: Usage;
}

export interface Pool {
  name: string;
  budget_usd: string;
  spent_usd: string;
  held_usd: string;
  period: "day" | "month" | null;
  exhausted: boolean;
}

export interface RefusedHost {
  host: string;
  profile: string;
  count: number;
  observed: boolean;
  allow: string | null;
  fix: string | null;
  sessions: string[];
}

export interface Line {
  time: string;
  request_id: string;
  decision: "allow" | "deny" | "observe";
  kind: string;
  via: string;
  source: string;
  session?: string;
  profile?: string;
  pool?: string;
  method?: string;
  host?: string;
  port?: number;
  path?: string;
  database?: string;
  status?: number;
  code?: string;
  message?: string;
  rule?: string;
  service?: string;
  operation?: string;
  approval?: string;
  error?: string;
  model?: string;
  tokens?: Tokens;
  cost_usd?: string;
  estimated?: boolean;
  count?: number;
  bytes_sent: number;
  bytes_received: number;
  duration_ms: number;
  first_byte_ms?: number;
  dns_ms?: number;
  connect_ms?: number;
  tls_ms?: number;
  budget_wait_ms?: number;
  approval_wait_ms?: number;
  upstream_addr?: string;
  upstream_request_id?: string;
}

export interface Decision {
  cursor: string;
  line: Line;
  fix: string | null;
  grants: Permission[];
}

export interface Decisions {
  decisions: Decision[];
  next: string | null;
  end: string;
  reached: string | null;
  from_file: boolean;
}

export interface Grant {
  id: string;
  created_by: Actor;
  expires_at: string | null;
  uses_left: number | null;
}

export interface Approval {
  id: string;
  session: string;
  pool: string | null;
  profile: string;
  labels: Record<string, string>;
  kind: string;
  summary: string;
  request: {
    method: string | null;
    host: string;
    port: number;
    path: string | null;
    operation: string | null;
    repo: string | null;
    refs: { name: string; old: string | null; new: string | null }[];
    mutations: string[];
    mcp_tools: string[];
    model: string | null;
    query_bytes: number;
    body_bytes: number | null;
  };
  budget: { budget_usd: string; spent_usd: string; max_budget_usd: string | null } | null;
  grants: Permission[];
  decisions: ("once" | "session" | "deny")[];
  opened_at: string;
  state: string;
  decided_by: Actor | null;
  decided_at: string | null;
}

export interface AdminEvent {
  id: number;
  time: string;
  type: string;
  actor: Actor;
  session: string | null;
  pool: string | null;
  // biome-ignore lint/suspicious/noExplicitAny: each type has its own fields, and new types come.
  data: Record<string, any>;
}

export interface ReportRow {
  keys: (string | null)[];
  calls: number;
  estimated: number;
  tokens: Tokens;
  cost_usd: string;
}

export interface Part {
  role: string;
  kind: string;
  name?: string;
  text: string;
}

export interface Turn {
  request_id: string;
  time: string;
  model: string | null;
  status: number | null;
  tokens: Tokens | null;
  cost_usd: string | null;
  truncated: boolean;
  input: Part[];
  output: Part[];
}

/** What a GET of each path gives. */
export interface Reads {
  whoami: Identity;
  status: Status;
  history: { samples: Sample[] };
  refused: { hosts: RefusedHost[] };
  decisions: Decisions;
  events: { events: AdminEvent[] };
  pools: { pools: Pool[] };
  sessions: { sessions: Session[] };
  approvals: { approvals: Approval[]; next: number | null };
  "usage/report": { rows: ReportRow[] };
  "pools/{}": Pool;
  "approvals/{}": Approval;
  "sessions/{}": Session;
  "sessions/{}/grants": { grants: Grant[] };
  "sessions/{}/conversation": { turns: Turn[]; next: string | null };
}

export type Query = Record<string, string | number | boolean | string[] | null | undefined>;

/** What every page is given. */
export interface PageProps {
  me: Identity;
  status: Status | undefined;
  /** The second part of the address, such as a session's id. */
  name: string;
  params: Record<string, string>;
}
