/** The base of this package's errors. */
export class PosternError extends Error {
  override name = "PosternError";
}

/** Postern refused the call. `code` is for programs, and `message` for people. */
export class ApiError extends PosternError {
  override name = "ApiError";

  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

/** Events after the cursor are no longer held. Without `after`, reading starts at the oldest. */
export class EventGap extends ApiError {
  override name = "EventGap";
}

/** No whole response came in time. A change may or may not have been made. */
export class Unreachable extends PosternError {
  override name = "Unreachable";
}

/** The delivery is not signed with this secret, or its time is over five minutes off. */
export class WebhookError extends PosternError {
  override name = "WebhookError";
}

export function isTransient(error: unknown): boolean {
  return error instanceof Unreachable || (error instanceof ApiError && error.status >= 500);
}
