import { Webhook, WebhookVerificationError } from "standardwebhooks";
import { WebhookError } from "./errors.js";
import type { Event } from "./schema.js";

/** Gives a delivery's event, or throws `WebhookError`. `body` must be as it came, not parsed. */
export function verifyWebhook(
  secret: string,
  body: string | Uint8Array,
  headers: Headers | Record<string, string | string[] | undefined>,
): Event {
  const pairs = Symbol.iterator in headers ? [...(headers as Headers)] : Object.entries(headers);
  const texts = Object.fromEntries(pairs.map(([name, value]) => [name, String(value ?? "")]));
  try {
    return new Webhook(secret).verify(body, texts) as Event;
  } catch (error) {
    throw error instanceof WebhookVerificationError ? new WebhookError(error.message) : error;
  }
}
