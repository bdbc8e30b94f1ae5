// Only for tsc, to which a mistake that goes unnoticed here is an error.

import type { Postern, Session } from "postern-client";

export async function typed(postern: Postern): Promise<void> {
  (await postern.putPool("acme", { budget_usd: "5", period: "day" })).spent_usd satisfies string;
  (await postern.getSession("run-7")) satisfies Session;
  for await (const event of postern.followEvents({ after: "latest" })) {
    if (event.type === "budget.threshold") event.data.spent_usd satisfies string;
    if (event.type === "approval.opened") event.data.request.host satisfies string;
    // @ts-expect-error
    event.data.spent_usd;
  }

  // @ts-expect-error
  await postern.putPool("acme", { budget_usd: "5", period: "week" });
  // @ts-expect-error
  await postern.decideApproval("a-1", { decision: "yes" });
  // @ts-expect-error
  await postern.session({ profile: "default", alow: [] });
  // @ts-expect-error
  await postern.session({});
  // @ts-expect-error
  await postern.listEvents({ follow: true });
}
