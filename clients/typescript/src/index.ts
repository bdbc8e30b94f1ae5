/// <reference lib="esnext.disposable" preserve="true" />

export { type FollowOptions, type OpenSession, Postern } from "./client.js";
export { ApiError, EventGap, PosternError, Unreachable, WebhookError } from "./errors.js";
export type * from "./schema.js";
export type { CallOptions, Settings } from "./transport.js";
export { verifyWebhook } from "./webhook.js";
